#pragma once

#include "worker/parallel/parameter_store.h"

namespace lockstep {

struct AverageSettings {
  double decay = 0;  // the share that the average keeps at each step; 0 for no average
  bool warms_up = false;

  // Steps count from 1. The warm-up is that of timm's ModelEmaV3.
  double decay_at(std::int64_t step) const;
};

// An exponential moving average of a store's trained weights and floating buffers.
class MovingAverage {
 public:
  MovingAverage(const ParameterStore& store, const Rank& rank, AverageSettings settings);

  // Sets it to the store's values.
  void restart();
  // Before each step, and outside its recording.
  void set_step(std::int64_t step);
  // Does nothing if `only_if`, a scalar on the device, is given and false.
  void update(const at::Tensor& only_if = {});

  // Laid out as the store's. What is not averaged is the store's own memory.
  const ParameterStore::Flats& flats() const { return flats_; }
  // Only its own memory: flat, and as one member's "<name>.average".
  Tensors flat_buffers() const;
  NamedTensors tensors(int member) const;

 private:
  const ParameterStore& store_;
  AverageSettings settings_;
  at::Tensor weight_;  // of the new values, on the device; defined with a warm-up
  ParameterStore::Flats flats_;
};

}  // namespace lockstep
