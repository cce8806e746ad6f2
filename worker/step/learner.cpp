#include "worker/step/learner.h"

#include "base/log.h"
#include "base/text.h"

namespace lockstep {
namespace {

std::unique_ptr<Reducer> make_reducer(const ParameterStore& store, const Gradients& gradients,
                                      const LearnerSetup& setup) {
  const Slices slices(setup.rank.peers, setup.buckets.virtual_ranks);
  return slices.are_virtual ? make_ordered_reducer(store, gradients, setup.rank, slices)
                            : make_bucketed_reducer(store, gradients, setup.rank, setup.overlaps_backward);
}

}  // namespace

Learner::Learner(const ModelSpec& model, const LearnerSetup& setup, const std::string& prefix) try
    : store(model, setup.rank, setup.store, prefix),
      gradients(store, setup.rank, setup.buckets),
      reducer(make_reducer(store, gradients, setup)),
      optimizer(model, store, gradients, setup.rank, setup.optimizer),
      footprint(Footprint::of(model, setup, prefix)) {
  if (setup.average.decay > 0) average.emplace(store, setup.rank, setup.average);
} catch (const c10::OutOfMemoryError&) {
  throw Footprint::of(model, setup, prefix).out_of_memory(setup.rank.device.memory_use().limit);
}

NamedTensors Learner::extra_state(int member) const {
  NamedTensors tensors = store.non_persistent(member);
  if (average) std::ranges::copy(average->tensors(member), std::back_inserter(tensors));
  return tensors;
}

Tensors Learner::flat_buffers() const {
  Tensors all(store.flats().begin(), store.flats().end());
  if (average) std::ranges::copy(average->flat_buffers(), std::back_inserter(all));
  std::ranges::transform(store.constants(), std::back_inserter(all), &NamedTensor::tensor);
  return all;
}

Footprint footprint_of(const std::vector<Learner*>& learners) {
  Footprint all;
  for (const Learner* learner : learners) {
    all.weights += learner->footprint.weights;
    all.gradients += learner->footprint.gradients;
    all.optimizer += learner->footprint.optimizer;
    for (const auto& [name, tensor] : learner->store.frozen())
      all.frozen += tensor.numel() * tensor.element_size();
  }
  return all;
}

std::int64_t updates_begun(const std::vector<Learner*>& learners) {
  std::int64_t updates = 0;
  for (Learner* learner : learners) updates += learner->optimizer.state().updates_begun();
  return updates;
}

void explaining_memory(Device& device, const std::vector<Learner*>& learners,
                       const std::function<void()>& work) {
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    const MemoryUse use = device.memory_use();
    Footprint parts = footprint_of(learners);
    parts.activations = use.limit - use.now;  // The activations have been freed by now.
    throw parts.out_of_memory(use.limit);
  }
}

void logging_memory(Device& device, const std::vector<Learner*>& learners,
                    const std::function<void()>& work) {
  device.reset_peak();
  const std::int64_t before = device.memory_use().now;
  explaining_memory(device, learners, work);
  const MemoryUse use = device.memory_use();
  log::info("rank 0 has {} of memory: {}, activations {}", size_text(use.limit),
            footprint_of(learners).text(), size_text(use.peak - before));
}

}  // namespace lockstep
