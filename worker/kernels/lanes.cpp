#include "worker/kernels/lanes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/lanes.cpp"
#include <hwy/foreach_target.h>  // Highway re-includes this file for each instruction set.
#include <hwy/highway.h>

#include <array>

HWY_BEFORE_NAMESPACE();
namespace lockstep::lanes::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using Tag = hn::ScalableTag<T>;
// A tile's sums and the vectors that it reads fill AVX2's sixteen registers.
template <typename T, int kRows>
using Sums = std::array<std::array<hn::Vec<Tag<T>>, kTile>, kRows>;

#define LOCKSTEP_UNROLL _Pragma("GCC unroll 4")

// Tiles have three rows, or two where that avoids a single-row tile, which could not hide the latency.
template <typename Kernel>
HWY_INLINE void for_each_tile(std::int64_t rows, const Kernel& kernel) {
  std::int64_t row = 0;
  for (; rows - row == 3 || rows - row > 4; row += 3) kernel.template run<3>(row);
  for (; rows - row >= 2; row += 2) kernel.template run<2>(row);
  if (row < rows) kernel.template run<1>(row);
}

template <typename T>
struct Multiply {
  Factors<T> weights;
  Matrix<T> in;
  Matrix<T> out;
  bool adds;
  std::size_t position;

  template <int kRows>
  HWY_INLINE void run(std::int64_t row) const {
    constexpr Tag<T> kTag;
    constexpr std::ptrdiff_t kLanes = hn::MaxLanes(kTag);
    const std::int64_t depth = std::ssize(in.rows);
    std::array<const T*, kTile> columns{};
    LOCKSTEP_UNROLL for (int p = 0; p < kTile; ++p) columns[p] =
        in.data + (in.positions[position + p] * kLanes);
    Sums<T, kRows> sums;
    LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) sums[i].fill(hn::Zero(kTag));

    for (std::int64_t r = 0; r < depth; ++r) {
      std::array<hn::Vec<Tag<T>>, kRows> factors;
      LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) factors[i] =
          hn::Set(kTag, weights.data[((row + i) * weights.row_step) + (r * weights.depth_step)]);
      LOCKSTEP_UNROLL for (int p = 0; p < kTile; ++p) {
        const auto value = hn::Load(kTag, columns[p] + (in.rows[r] * kLanes));
        LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) sums[i][p] =
            hn::MulAdd(factors[i], value, sums[i][p]);
      }
    }
    LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) {
      LOCKSTEP_UNROLL for (int p = 0; p < kTile; ++p) {
        T* place = out.data + ((out.rows[row + i] + out.positions[position + p]) * kLanes);
        hn::Store(adds ? hn::Add(hn::Load(kTag, place), sums[i][p]) : sums[i][p], kTag, place);
      }
    }
  }
};

template <typename T>
struct Correlate {
  Matrix<T> left;
  Matrix<T> right;
  T* totals;
  std::size_t tap;

  template <int kRows>
  HWY_INLINE void run(std::int64_t row) const {
    constexpr Tag<T> kTag;
    constexpr std::ptrdiff_t kLanes = hn::MaxLanes(kTag);
    const auto total = [&](int i, int r) {
      return totals + ((((row + i) * right.rows.size()) + tap + r) * kLanes);
    };
    std::array<const T*, kRows> lefts{};
    std::array<const T*, kTile> rights{};
    Sums<T, kRows> sums;
    LOCKSTEP_UNROLL for (int r = 0; r < kTile; ++r) rights[r] = right.data + (right.rows[tap + r] * kLanes);
    LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) {
      lefts[i] = left.data + (left.rows[row + i] * kLanes);
      sums[i].fill(hn::Zero(kTag));
    }

    for (std::size_t p = 0; p < left.positions.size(); ++p) {
      std::array<hn::Vec<Tag<T>>, kRows> factors;
      LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) factors[i] =
          hn::Load(kTag, lefts[i] + (left.positions[p] * kLanes));
      LOCKSTEP_UNROLL for (int r = 0; r < kTile; ++r) {
        const auto value = hn::Load(kTag, rights[r] + (right.positions[p] * kLanes));
        LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) sums[i][r] =
            hn::MulAdd(factors[i], value, sums[i][r]);
      }
    }
    LOCKSTEP_UNROLL for (int i = 0; i < kRows; ++i) {
      LOCKSTEP_UNROLL for (int r = 0; r < kTile; ++r)
          hn::Store(hn::Add(hn::Load(kTag, total(i, r)), sums[i][r]), kTag, total(i, r));
    }
  }
};

template <typename T>
int count_lanes() {
  return hn::MaxLanes(Tag<T>());
}

template <typename T>
void multiply_tiles(Factors<T> factors, Matrix<T> in, Matrix<T> out, bool adds) {
  for (std::size_t position = 0; position < in.positions.size(); position += kTile)
    for_each_tile(std::ssize(out.rows), Multiply<T>{factors, in, out, adds, position});
}

template <typename T>
void correlate_tiles(Matrix<T> left, Matrix<T> right, T* sums) {
  for (std::size_t tap = 0; tap < right.rows.size(); tap += kTile)
    for_each_tile(std::ssize(left.rows), Correlate<T>{left, right, sums, tap});
}

// As in PyTorch, the first maximum wins, and NaN passes through.
template <typename T>
void pool_windows(const Pooling& pooling, const T* in, T* out, T* choices) {
  constexpr Tag<T> kTag;
  constexpr std::ptrdiff_t kLanes = hn::MaxLanes(kTag);
  const auto [channels, windows, window, pitch, relu] = pooling;
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    const T* next = in + (channel * pitch * kLanes);
    for (std::int64_t w = 0; w < windows; ++w, next += window * kLanes, out += kLanes, choices += kLanes) {
      auto best = hn::Load(kTag, next);
      auto choice = hn::Zero(kTag);
      for (std::int64_t i = 1; i < window; ++i) {
        const auto value = hn::Load(kTag, next + (i * kLanes));
        const auto better = hn::Or(hn::Gt(value, best), hn::IsNaN(value));
        best = hn::IfThenElse(better, value, best);
        choice = hn::IfThenElse(better, hn::Set(kTag, static_cast<T>(i)), choice);
      }
      if (relu) {
        const auto cut = hn::Le(best, hn::Zero(kTag));
        best = hn::IfThenZeroElse(cut, best);
        choice = hn::IfThenElse(cut, hn::Set(kTag, -1), choice);
      }
      hn::Store(best, kTag, out);
      hn::Store(choice, kTag, choices);
    }
  }
}

template <typename T>
void unpool_windows(const Pooling& pooling, const T* gradient, const T* choices, T* out, T* totals) {
  constexpr Tag<T> kTag;
  constexpr std::ptrdiff_t kLanes = hn::MaxLanes(kTag);
  const auto [channels, windows, window, pitch, relu] = pooling;
  for (std::int64_t channel = 0; channel < channels; ++channel, totals += kLanes) {
    T* next = out + (channel * pitch * kLanes);
    auto total = hn::Zero(kTag);
    for (std::int64_t w = 0; w < windows; ++w, gradient += kLanes, choices += kLanes) {
      const auto value = hn::Load(kTag, gradient);
      const auto choice = hn::Load(kTag, choices);
      total = hn::Add(total, hn::IfThenElseZero(hn::Ge(choice, hn::Zero(kTag)), value));
      for (std::int64_t i = 0; i < window; ++i, next += kLanes)
        hn::Store(hn::IfThenElseZero(hn::Eq(choice, hn::Set(kTag, static_cast<T>(i))), value), kTag, next);
    }
    hn::Store(hn::Add(hn::Load(kTag, totals), total), kTag, totals);
  }
}

}  // namespace
}  // namespace lockstep::lanes::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::lanes {

template <typename T>
int count() {
  HWY_EXPORT_T(table, count_lanes<T>);
  return HWY_DYNAMIC_DISPATCH_T(table)();
}

template <typename T>
void multiply(Factors<T> factors, Matrix<T> in, Matrix<T> out, bool adds) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(multiply_tiles<T>)(factors, in, out, adds);
}

template <typename T>
void correlate(Matrix<T> left, Matrix<T> right, T* sums) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(correlate_tiles<T>)(left, right, sums);
}

template <typename T>
void pool(const Pooling& pooling, const T* in, T* out, T* choices) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(pool_windows<T>)(pooling, in, out, choices);
}

template <typename T>
void unpool(const Pooling& pooling, const T* gradient, const T* choices, T* out, T* totals) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(unpool_windows<T>)(pooling, gradient, choices, out, totals);
}

template int count<float>();
template int count<double>();
template void multiply(Factors<float>, Matrix<float>, Matrix<float>, bool);
template void multiply(Factors<double>, Matrix<double>, Matrix<double>, bool);
template void correlate(Matrix<float>, Matrix<float>, float*);
template void correlate(Matrix<double>, Matrix<double>, double*);
template void pool(const Pooling&, const float*, float*, float*);
template void pool(const Pooling&, const double*, double*, double*);
template void unpool(const Pooling&, const float*, const float*, float*, float*);
template void unpool(const Pooling&, const double*, const double*, double*, double*);

}  // namespace lockstep::lanes
#endif
