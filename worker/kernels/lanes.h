#pragma once

#include <cstdint>
#include <span>

// These convolution loops run their vector lanes across samples, which fills them however few the channels
// are. Data is packed as [element][lane], and tables of offsets, in vectors, describe the geometry. T is
// float or double. Each call uses the processor's widest instruction set.
namespace lockstep::lanes {

// With fewer float lanes than AVX2's eight, LibTorch's kernels are faster.
constexpr int kLeast = 8;

constexpr std::int64_t kTile = 4;  // Tables of positions and of taps are padded to a multiple of kTile.

using Offsets = std::span<const std::int32_t>;

// The vector at (row, position) is data[rows[row] + positions[position]].
template <typename T>
struct Matrix {
  T* data;
  Offsets rows;
  Offsets positions;
};

template <typename T>
int count();

// The number at (i, r) is data[i x row_step + r x depth_step].
template <typename T>
struct Factors {
  const T* data;
  std::int64_t row_step;
  std::int64_t depth_step;
};

// Sets out(i, p) to the sum over r of factors(i, r) * in(r, p), or with `adds` adds that sum to it. Vectors
// of `out` may coincide.
template <typename T>
void multiply(Factors<T> factors, Matrix<T> in, Matrix<T> out, bool adds = true);

// sums[i][r] += the sum over p of left(i, p) * right(r, p), lane by lane. `right` has whole tiles of rows.
template <typename T>
void correlate(Matrix<T> left, Matrix<T> right, T* sums);

struct Pooling {
  std::int64_t channels;
  std::int64_t windows;  // windows per channel
  std::int64_t window;   // vectors per window: 4 with max-pooling, and 1 without
  std::int64_t pitch;    // distance between channels, in vectors
  bool relu;
};

// `choices` gets which vector of its window each lane of `out` came from, or -1 where ReLU cut it off.
template <typename T>
void pool(const Pooling& pooling, const T* in, T* out, T* choices);

// Computes the gradient of pool(), and adds each channel's sum to its vector of `totals`.
template <typename T>
void unpool(const Pooling& pooling, const T* gradient, const T* choices, T* out, T* totals);

}  // namespace lockstep::lanes
