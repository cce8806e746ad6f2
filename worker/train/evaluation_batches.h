#pragma once

#include "worker/data/feeder.h"
#include "worker/train/run.h"

namespace lockstep {

// Goes once through `dataset`, in order and shared between the ranks, without gradients and in the run's
// precision. `visit` gets empty slices too, so it may issue collectives. Returns the number of bad files that
// were left out, or nothing if any rank was asked to stop. Collective.
std::optional<std::int64_t> for_each_evaluation_batch(const Run& run, const Dataset& dataset,
                                                      const std::function<void(const DeviceBatch&)>& visit,
                                                      bool one_by_one = false);

// Throws if no sample of the split has a label. It reads only as far as the first that has one. Collective.
void refuse_unlabelled(const Run& run, Split split);

// On rank 0, for each place in `own`, the ranks' tensors in order and on the host; on the others, none. A
// rank whose slice is empty gives none. Collective.
std::vector<Tensors> gather_rows(Communicator& host, const Tensors& own, std::int64_t rows);

// A safetensors file.
std::string serialised(const NamedTensors& tensors);

}  // namespace lockstep
