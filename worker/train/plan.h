#pragma once

#include <optional>
#include <string>

#include "loader/sample_order.h"
#include "proto/layers.h"
#include "proto/manifest.h"

// From the configuration, the rank count and the checkpoint to the run that will take place.
namespace lockstep {

// Fixes the global batch, the learning rate, the micro-batch and the accumulation. The first two are the
// checkpoint's, if there is one and they were not given.
void resolve_batches(Configuration& configuration, const std::optional<Manifest>& stored, int ranks);

// Throws bad input that names each setting of at least `role` that differs from the checkpoint's.
// An imported model is known by its fingerprint, not by its path.
void refuse_changes(const Config& config, const std::string& model_fingerprint, const Manifest& stored,
                    About::Role role);
void refuse_other_data(const Config& config, const Manifest& stored, const std::string& fingerprint);

Config stored_config(const Manifest& stored);
Manifest make_manifest(const Config& config, const RunState& state, int ranks,
                       const std::string& data_fingerprint);

inline Cursor cursor_of(const RunState& state) { return {state.epoch(), state.position()}; }

// The forward passes that every rank makes for a global batch of this size. Each cuts its slice evenly.
std::int64_t micro_batches(const TrainerConfig& config, int ranks, std::int64_t global_size);

// Whether any forward pass of an epoch has a single sample: on one rank, or with `pooled`, on all together.
bool has_single_sample_pass(const TrainerConfig& config, const SampleOrder& order, Cursor start, int ranks,
                            bool pooled);

std::int64_t last_step(const TrainerConfig& config, const SampleOrder& order, const RunState& state);

}  // namespace lockstep
