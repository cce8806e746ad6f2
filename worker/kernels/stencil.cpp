#include "worker/kernels/stencil.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/stencil.cpp"
#include <hwy/foreach_target.h>  // Highway re-includes this file for each instruction set.

#include "worker/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::stencil::HWY_NAMESPACE {
namespace {

using namespace vectors::HWY_NAMESPACE;
using std::int64_t;

// A tile spans this many pixels and kVectors of channels, or `width` channels if that is less than a vector.
constexpr int kTilePixels = 4;

template <typename T>
struct Apply {
  const T* source;
  const T* weights;
  const T* bias;
  T* target;

  template <int kPixels, int kVectors>
  HWY_INLINE void tile(const Run& run, int64_t pixel, int64_t channel, int64_t width) const {
    std::array<std::array<Vector<T>, kVectors>, kPixels> sums;
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto first = bias != nullptr ? load_some(bias + channel + (v * kLanes<T>), width) : splat<T>(0);
      LOCKSTEP_UNROLL for (int p = 0; p < kPixels; ++p) sums[p][v] = first;
    }
    const int64_t step = run.source_step;
    const int64_t origin = run.source + (pixel * step) + channel;
    for (const Tap tap : run.taps) {
      const T* const from = source + (origin + tap.source);
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        const auto weight = load_some(weights + tap.weight + channel + (v * kLanes<T>), width);
        LOCKSTEP_UNROLL for (int p = 0; p < kPixels; ++p) {
          sums[p][v] = hn::MulAdd(weight, load_some(from + (p * step) + (v * kLanes<T>), width), sums[p][v]);
        }
      }
    }
    T* const to = target + run.target + (pixel * run.target_step) + channel;
    const int64_t target_step = run.target_step;
    LOCKSTEP_UNROLL for (int p = 0; p < kPixels; ++p) {
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        store_some(sums[p][v], to + (p * target_step) + (v * kLanes<T>), width);
      }
    }
  }
};

template <typename T>
struct Correlate {
  const T* source;
  const T* target;
  T* weights;
  T* bias;

  template <int kPixels, int kVectors>
  HWY_INLINE void tile(const Run& run, int64_t pixel, int64_t channel, int64_t width) const {
    const T* const first_target = target + run.target + (pixel * run.target_step) + channel;
    std::array<std::array<Vector<T>, kVectors>, kPixels> factors;
    LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      auto sum = splat<T>(0);
      LOCKSTEP_UNROLL for (int p = 0; p < kPixels; ++p) {
        factors[p][v] = load_some(first_target + (p * run.target_step) + (v * kLanes<T>), width);
        sum = hn::Add(sum, factors[p][v]);
      }
      if (bias == nullptr) continue;
      T* const total = bias + channel + (v * kLanes<T>);
      store_some(hn::Add(sum, load_some(total, width)), total, width);
    }
    const int64_t step = run.source_step;
    const int64_t origin = run.source + (pixel * step) + channel;
    for (T* const totals = weights + channel; const Tap tap : run.taps) {
      const T* const from = source + (origin + tap.source);
      LOCKSTEP_UNROLL for (int v = 0; v < kVectors; ++v) {
        auto sum = load_some(totals + tap.weight + (v * kLanes<T>), width);
        LOCKSTEP_UNROLL for (int p = 0; p < kPixels; ++p) {
          sum = hn::MulAdd(factors[p][v], load_some(from + (p * step) + (v * kLanes<T>), width), sum);
        }
        store_some(sum, totals + tap.weight + (v * kLanes<T>), width);
      }
    }
  }
};

template <typename T, int kPixels>
HWY_INLINE void across_channels(const auto& kernel, const Run& run, int64_t pixel, int64_t channels) {
  constexpr int kVectors = kHas32Registers || kPixels < kTilePixels ? 4 : 3;
  int64_t channel = 0;
  for (; channel + (kVectors * kLanes<T>) <= channels; channel += kVectors * kLanes<T>)
    kernel.template tile<kPixels, kVectors>(run, pixel, channel, kLanes<T>);
  for (; channel + (2 * kLanes<T>) <= channels; channel += 2 * kLanes<T>)
    kernel.template tile<kPixels, 2>(run, pixel, channel, kLanes<T>);
  for (; channel < channels; channel += kLanes<T>)
    kernel.template tile<kPixels, 1>(run, pixel, channel, channels - channel);
}

template <typename T, typename Kernel>
HWY_INLINE void for_each_tile(const Kernel kernel, std::span<const Run> runs, int64_t channels) {
  for (const Run run : runs) {
    int64_t pixel = 0;
    for (; pixel + kTilePixels <= run.count; pixel += kTilePixels)
      across_channels<T, kTilePixels>(kernel, run, pixel, channels);
    for (; pixel < run.count; ++pixel) across_channels<T, 1>(kernel, run, pixel, channels);
  }
}

template <typename T>
void apply_runs(std::span<const Run> runs, int64_t channels, const T* source, const T* weights, const T* bias,
                T* target) {
  for_each_tile<T>(Apply<T>{source, weights, bias, target}, runs, channels);
}

template <typename T>
void correlate_runs(std::span<const Run> runs, int64_t channels, const T* source, const T* target, T* weights,
                    T* bias) {
  for_each_tile<T>(Correlate<T>{source, target, weights, bias}, runs, channels);
}

}  // namespace
}  // namespace lockstep::stencil::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::stencil {

template <typename T>
void apply(std::span<const Run> runs, std::int64_t channels, const T* source, const T* weights, const T* bias,
           T* target) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(apply_runs<T>)(runs, channels, source, weights, bias, target);
}

template <typename T>
void correlate(std::span<const Run> runs, std::int64_t channels, const T* source, const T* target, T* weights,
               T* bias) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(correlate_runs<T>)(runs, channels, source, target, weights, bias);
}

template void apply(std::span<const Run>, std::int64_t, const float*, const float*, const float*, float*);
template void apply(std::span<const Run>, std::int64_t, const double*, const double*, const double*, double*);
template void correlate(std::span<const Run>, std::int64_t, const float*, const float*, float*, float*);
template void correlate(std::span<const Run>, std::int64_t, const double*, const double*, double*, double*);

}  // namespace lockstep::stencil
#endif
