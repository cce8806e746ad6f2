#include "worker/optim/moving_average.h"

#include <array>

namespace lockstep {
namespace {

constexpr std::array kAveraged{ParameterStore::kWeights, ParameterStore::kBuffers};

}  // namespace

MovingAverage::MovingAverage(const ParameterStore& store, const Rank& rank, double decay)
    : store_(store), decay_(decay), flats_(store.flats()) {
  for (const auto kind : kAveraged)
    flats_[kind] = flat_zeros(rank, flats_[kind].numel(), flats_[kind].scalar_type());
}

void MovingAverage::restart() {
  for (const auto kind : kAveraged) flats_[kind].copy_(store_.flats()[kind]);
}

void MovingAverage::update(const at::Tensor& only_if) {
  for (const auto kind : kAveraged) {
    const at::Tensor& now = store_.flats()[kind];
    if (only_if.defined()) {
      flats_[kind].lerp_(now, only_if.to(now.scalar_type()) * (1 - decay_));
    } else {
      flats_[kind].lerp_(now, 1 - decay_);
    }
  }
}

Tensors MovingAverage::flat_buffers() const { return {flats_[kAveraged[0]], flats_[kAveraged[1]]}; }

NamedTensors MovingAverage::tensors(int member) const {
  NamedTensors named;
  for (const auto kind : kAveraged) {
    for (const Slot& slot : store_.slots(kind))
      named.push_back({slot.name + ".average", slot.view_in(flats_[kind], member)});
  }
  return named;
}

}  // namespace lockstep
