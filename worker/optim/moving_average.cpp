#include "worker/optim/moving_average.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace lockstep {
namespace {

constexpr std::array kAveraged{ParameterStore::kWeights, ParameterStore::kBuffers};

}  // namespace

double AverageSettings::decay_at(std::int64_t step) const {
  return warms_up ? std::min(decay, 1 - std::pow(step, -2.0 / 3)) : decay;
}

MovingAverage::MovingAverage(const ParameterStore& store, const Rank& rank, AverageSettings settings)
    : store_(store), settings_(settings), flats_(store.flats()) {
  if (settings.warms_up) weight_ = store.weights().new_ones({});
  for (const auto kind : kAveraged)
    flats_[kind] = flat_zeros(rank, flats_[kind].numel(), flats_[kind].scalar_type());
}

void MovingAverage::restart() {
  for (const auto kind : kAveraged) flats_[kind].copy_(store_.flats()[kind]);
}

void MovingAverage::set_step(std::int64_t step) {
  if (weight_.defined()) weight_.fill_(1 - settings_.decay_at(step));
}

void MovingAverage::update(const at::Tensor& only_if) {
  for (const auto kind : kAveraged) {
    // The padding is left out, since its length depends on the rank count and would move the threads' shares.
    const at::Tensor now = store_.flats()[kind].narrow(0, 0, store_.length(kind));
    const at::Tensor average = flats_[kind].narrow(0, 0, store_.length(kind));
    if (weight_.defined()) {
      average.lerp_(now, only_if.defined() ? weight_ * only_if : weight_);
    } else if (only_if.defined()) {
      average.lerp_(now, only_if.to(now.scalar_type()) * (1 - settings_.decay));
    } else {
      average.lerp_(now, 1 - settings_.decay);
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
