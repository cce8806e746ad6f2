#pragma once

#include <cstdint>
#include <span>

// The loops of a depthwise convolution, with vector lanes across the channels, which are innermost. T is
// float or double. Offsets and steps count elements.
namespace lockstep::stencil {

// From a target pixel's source, to the pixel that a weight multiplies.
struct Tap {
  std::int32_t source;
  std::int32_t weight;

  bool operator==(const Tap&) const = default;
};

// Evenly spaced pixels that have the same taps.
struct Run {
  std::int64_t target;
  std::int64_t source;
  std::int64_t count;
  std::int64_t target_step;
  std::int64_t source_step;
  std::span<const Tap> taps;
};

// target = bias + the sum over the taps of source x weight. `bias` may be null.
template <typename T>
void apply(std::span<const Run> runs, std::int64_t channels, const T* source, const T* weights, const T* bias,
           T* target);

// Each weight gains the sum of its source x target, and `bias`, unless null, that of the targets.
template <typename T>
void correlate(std::span<const Run> runs, std::int64_t channels, const T* source, const T* target, T* weights,
               T* bias);

}  // namespace lockstep::stencil
