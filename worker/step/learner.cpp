#include "worker/step/learner.h"

namespace lockstep {
namespace {

ReplicaSettings sharing_frozen(ReplicaSettings settings) {
  settings.store.shares_frozen = true;
  return settings;
}

}  // namespace

Learner::Learner(const Model& model, const LearnerSetup& setup, const std::string& name_prefix) try
    : replica(model, setup.rank, sharing_frozen(setup.replica), name_prefix),
      reducer(replica, setup.rank, setup.reducer),
      optimizer(model, replica, reducer, setup.rank, setup.optimizer),
      footprint(Footprint::of(model, setup, name_prefix)) {
  if (const Slices slices(setup.rank.peers, setup.reducer.buckets.virtual_ranks); slices.are_virtual)
    slice_reducer.emplace(replica, setup.rank, slices, reducer.sums());
} catch (const c10::OutOfMemoryError&) {
  throw Footprint::of(model, setup, name_prefix).out_of_memory(setup.rank.device.memory_use().limit);
}

Footprint footprint_of(const std::vector<Learner*>& learners) {
  Footprint all;
  for (const Learner* learner : learners) {
    all.weights += learner->footprint.weights;
    all.gradients += learner->footprint.gradients;
    all.optimizer += learner->footprint.optimizer;
    for (const auto& [name, tensor] : learner->replica.frozen())
      all.frozen += tensor.numel() * tensor.element_size();
  }
  return all;
}

void explaining_memory(const Device& device, const std::vector<Learner*>& learners,
                       const std::function<void()>& work) {
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    const MemoryUse use = device.memory_use();
    Footprint parts = footprint_of(learners);
    parts.activations = use.limit - use.now;  // they have been freed by now
    throw parts.out_of_memory(use.limit);
  }
}

}  // namespace lockstep
