#pragma once

#include "worker/data/feeder.h"
#include "worker/train/run.h"

namespace lockstep {

// What was computed from one slice. An empty slice has no tensors.
struct SliceResult {
  Tensors tensors;
  std::int64_t rows = 0;
};

struct EvaluationPass {
  // Without gradients and in the run's precision. It may be called side by side.
  std::function<Tensors(const Batch&)> compute;
  // After each global batch, with this rank's slices. It may issue collectives.
  std::function<void(std::vector<SliceResult>)> collect;
  bool one_by_one = false;
  std::function<void()> before_failing;  // as for a Feeder
};

// Goes once through `dataset`, in order and shared between the ranks. Returns the number of bad files that
// were left out, or nothing if any rank was asked to stop. Collective.
std::optional<std::int64_t> for_each_evaluation_batch(const Run& run, const Dataset& dataset,
                                                      const EvaluationPass& pass);

// Throws if no sample of the split has a label. It reads only as far as the first that has one. Collective.
void refuse_unlabelled(const Run& run, Split split);

// On rank 0, for each place in the results, all slices' tensors in order and on the host; on the others,
// none. Collective.
std::vector<Tensors> gather_rows(Communicator& host, const std::vector<SliceResult>& own);

// A safetensors file.
std::string serialised(const NamedTensors& tensors);

}  // namespace lockstep
