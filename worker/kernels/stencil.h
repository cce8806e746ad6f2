#pragma once

#include <cstdint>
#include <span>

// These depthwise convolution loops run their vector lanes across the channels, which are innermost. T is
// float or double. Offsets and steps count elements.
namespace lockstep::stencil {

// A Tap holds a weight's offset, and the offset from a target's source to the pixel that it multiplies.
struct Tap {
  std::int32_t source;
  std::int32_t weight;

  bool operator==(const Tap&) const = default;
};

// A Run is a set of evenly spaced pixels that have the same taps.
struct Run {
  std::int64_t target;
  std::int64_t source;
  std::int64_t count;
  std::int64_t target_step;
  std::int64_t source_step;
  std::span<const Tap> taps;
};

// Computes target = bias + the sum over the taps of source x weight. `bias` may be null.
template <typename T>
void apply(std::span<const Run> runs, std::int64_t channels, const T* source, const T* weights, const T* bias,
           T* target);

// Adds the sum of source x target to each weight, and the sum of the targets to `bias` unless that is null.
template <typename T>
void correlate(std::span<const Run> runs, std::int64_t channels, const T* source, const T* target, T* weights,
               T* bias);

}  // namespace lockstep::stencil
