#pragma once

#include "worker/parallel/parameter_store.h"

namespace lockstep {

struct AverageSettings {
  double decay = 0;  // The average keeps this share at each step, and 0 turns it off.
  bool warms_up = false;

  // Steps count from 1. The warm-up is that of timm's ModelEmaV3.
  double decay_at(std::int64_t step) const;
};

// A MovingAverage is an exponential moving average of a store's trained weights and floating buffers.
class MovingAverage {
 public:
  MovingAverage(const ParameterStore& store, const Rank& rank, AverageSettings settings);

  // Resets the average to the store's values.
  void restart();
  // Call this before each step, and outside the step's CUDA graph.
  void set_step(std::int64_t step);
  // Does nothing if `only_if`, a scalar on the device, is given and false.
  void update(const at::Tensor& only_if = {});

  // The flats are laid out like the store's. Those that are not averaged are the store's own memory.
  const ParameterStore::Flats& flats() const { return flats_; }
  // These two return only the averaged memory: as flat buffers, and as one member's "<name>.average".
  Tensors flat_buffers() const;
  NamedTensors tensors(int member) const;

 private:
  const ParameterStore& store_;
  AverageSettings settings_;
  at::Tensor weight_;  // With a warm-up, this device scalar is the weight of the new values.
  ParameterStore::Flats flats_;
};

}  // namespace lockstep
