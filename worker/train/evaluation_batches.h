#pragma once

#include "worker/data/feeder.h"
#include "worker/train/run.h"

namespace lockstep {

// A SliceResult holds what was computed from one slice. An empty slice has no tensors.
struct SliceResult {
  Tensors tensors;
  std::int64_t rows = 0;
};

struct EvaluationPass {
  // `compute` runs without gradients and in the run's precision. It may be called in parallel.
  std::function<Tensors(const Batch&)> compute;
  // `collect` gets this rank's slices after each global batch. It may issue collectives.
  std::function<void(std::vector<SliceResult>)> collect;
  bool one_by_one = false;
  std::function<void()> before_failing;  // The pass hands this function to its Feeder.
};

// Goes once through `dataset`, in order and shared between the ranks. Returns the number of bad files that
// were left out, or nothing if any rank was asked to stop. Collective.
std::optional<std::int64_t> for_each_evaluation_batch(const Run& run, const Dataset& dataset,
                                                      const EvaluationPass& pass);

// Throws if no sample of the split has a label. It reads only as far as the first that has one. Collective.
void refuse_unlabelled(const Run& run, Split split);

// Returns on rank 0, for each place in the results, all slices' tensors in order and on the host. The other
// ranks get none. Collective.
std::vector<Tensors> gather_rows(Communicator& host, const std::vector<SliceResult>& local);

// Returns the tensors as the bytes of a safetensors file.
std::string serialised(const NamedTensors& tensors);

}  // namespace lockstep
