#pragma once

#include "worker/import/program.h"

// These passes make an exported graph fit for training. A pass that can't be sure of its result throws bad
// input with the remedy.
namespace lockstep {

// Derives an evaluation graph for an archive without one: dropout is off, and BatchNorm uses running stats.
Graph evaluation_graph(Graph training);

// Makes a graph that was exported at one batch size accept any batch size.
void free_batch_size(Program& program);

// Throws if the graph changes a buffer, since each rank would do so with different evaluation data.
void refuse_writes_in_evaluation(Graph graph);

// Replaces a reshape's -1 by the actual size, which can't be inferred from an empty slice of a batch.
void spell_out_sizes(Program& program);

// Replaces `view` by `reshape`, which copies instead of failing if the strides differ from the exporter's.
void replace_views(Graph& graph);

// Returns whether the graph reads strides, or writes through a reshape that channels last would make a copy.
bool needs_default_strides(const Graph& graph);

}  // namespace lockstep
