#pragma once

#include "worker/import/program.h"

// Passes that make an exported graph fit for training. Each throws bad input, with the remedy, where it can't
// be sure of the result.
namespace lockstep {

// For an archive that holds only a graph in training mode: dropout off, and BatchNorm on running statistics.
Graph evaluation_graph(Graph training);

// For a graph that was exported at one batch size.
void free_batch_size(Program& program);

// Throws if it changes a buffer: each rank would do so with its own part of the evaluation data.
void refuse_writes_in_evaluation(Graph graph);

// Replaces a reshape's -1 by the size it stands for. An empty slice of a batch has no elements to infer it
// from.
void spell_out_sizes(Program& program);

// `view` fails on a tensor that is not laid out as the exporter's was, and `reshape` copies instead.
void replace_views(Graph& graph);

// Whether it reads strides, or writes through a reshape that channels last would turn into a copy.
bool needs_default_strides(const Graph& graph);

}  // namespace lockstep
