#pragma once

#include "worker/parallel/parameter_store.h"

namespace lockstep {

// An exponential moving average of a store's trained weights and floating buffers.
class MovingAverage {
 public:
  // `decay` is the share that it keeps at each step.
  MovingAverage(const ParameterStore& store, const Rank& rank, double decay);

  // Sets it to the store's values.
  void restart();
  // Does nothing if `only_if`, a scalar on the device, is given and false.
  void update(const at::Tensor& only_if = {});

  // Laid out as the store's. What is not averaged is the store's own memory.
  const ParameterStore::Flats& flats() const { return flats_; }
  // Only its own memory: flat, and as one member's "<name>.average".
  Tensors flat_buffers() const;
  NamedTensors tensors(int member) const;

 private:
  const ParameterStore& store_;
  double decay_;
  ParameterStore::Flats flats_;
};

}  // namespace lockstep
