#include "worker/kernels/gemm.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <array>

#include "loader/sample_order.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/gemm.cpp"
#include <hwy/foreach_target.h>  // Highway re-includes this file for each instruction set.

#include "worker/kernels/vectors-inl.h"

// A tile of the result stays in registers. A block of the right factor, packed into panels of the tile's
// width, stays in the second-level cache, and the left factor's rows stream past it.
HWY_BEFORE_NAMESPACE();
namespace lockstep::gemm::HWY_NAMESPACE {
namespace {

using namespace vectors::HWY_NAMESPACE;
using std::int64_t;

constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = kHas32Registers ? 4 : 2;
template <typename T>
constexpr int64_t kPanelWidth = kLanes<T> * kTileVectors;

constexpr int64_t kBlockBytes = (kHas32Registers ? 512 : 192) << 10;
constexpr int64_t kMostDepth = 512;
// The left factor is prefetched this many rows at a time, and also packed if its columns are contiguous.
constexpr int64_t kGroupRows = 48;
constexpr int64_t kMostPackedDepth = 128;

// Returns a length that cuts `total` about evenly, is at most `most`, and is a multiple of `unit`.
int64_t piece_length(int64_t total, int64_t most, int64_t unit) {
  return divide_up(total, divide_up(total, most) * unit) * unit;
}

// `tile` has at most kTileRows rows, and its columns span kVectors vectors.
template <int kVectors, typename T>
HWY_NOINLINE void multiply_tile(const Product<T>& tile, PrefetchQueue& upcoming) {
  constexpr Tag<T> kTag;
  std::array<const T*, kTileRows> left{};  // Rows past the end repeat the last row.
  std::array<std::array<Vector<T>, kVectors>, kTileRows> sums;
  LOCKSTEP_UNROLL for (int i = 0; i < kTileRows; ++i) {
    left[i] = tile.left.from(std::min<int64_t>(i, tile.rows - 1), 0).data;
    LOCKSTEP_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::Zero(kTag);
  }
  const T* right = tile.right.data;
  const int64_t right_step = tile.right.row_stride;
  const int64_t left_step = tile.left.column_stride;
  for (int64_t at = 0, rest = tile.depth; rest > 0; --rest, at += left_step, right += right_step) {
    if (rest % 8 == 0) upcoming.fetch<kTileVectors>();
    // A packed left factor has a cache line for each step.
    __builtin_prefetch(left[kTileRows / 2] + at + (12 * kGroupRows));
    std::array<Vector<T>, kVectors> row;
    LOCKSTEP_UNROLL for (int j = 0; j < kVectors; ++j) row[j] = hn::LoadU(kTag, right + (j * kLanes<T>));
    LOCKSTEP_UNROLL for (int i = 0; i < kTileRows; ++i) {
      const auto factor = splat(left[i][at]);
      LOCKSTEP_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, row[j], sums[i][j]);
    }
  }

  const int64_t rows = tile.rows;
  const int64_t last = tile.columns - ((kVectors - 1) * kLanes<T>);
  const Matrix<T> out = tile.out;
  const auto for_each_sum = [&](const auto& visit) LOCKSTEP_INLINE_LAMBDA {
    LOCKSTEP_UNROLL for (int n = 0; n < kTileRows * kVectors; ++n) {
      const int i = n / kVectors;
      const int j = n % kVectors;
      if (i < rows) visit(sums[i][j], i, j * kLanes<T>, j + 1 < kVectors ? kLanes<T> : last);
    }
  };
  if (const auto addend = tile.accumulates ? Matrix<const T>(out) : Matrix<const T>{tile.bias, 0};
      addend.data != nullptr) {
    for_each_sum([&](Vector<T>& sum, int row, int64_t column, int64_t count) LOCKSTEP_INLINE_LAMBDA {
      sum = hn::Add(sum, load_some(addend.data + (row * addend.row_stride) + column, count));
    });
  }
  for_each_sum([&](Vector<T>& sum, int row, int64_t column, int64_t count) LOCKSTEP_INLINE_LAMBDA {
    store_some(sum, out.data + (row * out.row_stride) + column, count);
  });
}

// The right factor's panels are `panel_stride` apart.
template <typename T>
void multiply_tiles(const Product<T>& product, int64_t panel_stride, PrefetchQueue& upcoming) {
  Product<T> tile = product;
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    tile.rows = std::min(kTileRows, product.rows - row);
    tile.left.data = product.left.from(row, 0).data;
    tile.right.data = product.right.data;
    for (int64_t column = 0; column < product.columns;
         column += kPanelWidth<T>, tile.right.data += panel_stride) {
      tile.columns = std::min(kPanelWidth<T>, product.columns - column);
      tile.out.data = product.out.from(row, column).data;
      if (product.bias != nullptr) tile.bias = product.bias + column;
      switch (divide_up(tile.columns, kLanes<T>)) {
        case 1: multiply_tile<1>(tile, upcoming); break;
        case 2: multiply_tile<2>(tile, upcoming); break;
        case 3: multiply_tile<std::min<int>(3, kTileVectors)>(tile, upcoming); break;
        default: multiply_tile<kTileVectors>(tile, upcoming);
      }
    }
  }
}

template <typename T>
void multiply_unpacked(const Product<T>& product, PrefetchQueue& upcoming) {
  multiply_tiles(product, kPanelWidth<T>, upcoming);
}

// Transposes a square of vectors with log2(side) perfect shuffles. Missing rows count as zeros.
template <typename T>
HWY_INLINE void transpose_square(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to,
                                 int64_t stored) {
  constexpr Tag<T> kTag;
  constexpr int kSide = kLanes<T>;
  std::array<Vector<T>, kSide> square;
  LOCKSTEP_UNROLL for (int i = 0; i < kSide; ++i) {
    square[i] = i < rows ? load_some(from.data + (i * from.row_stride), columns) : hn::Zero(kTag);
  }
  LOCKSTEP_UNROLL for (int bit = 1; bit < kSide; bit *= 2) {
    const auto before = square;
    LOCKSTEP_UNROLL for (int64_t i = 0; i < kSide / 2; ++i) {
      square[2 * i] = hn::InterleaveWholeLower(kTag, before[i], before[i + (kSide / 2)]);
      square[(2 * i) + 1] = hn::InterleaveWholeUpper(kTag, before[i], before[i + (kSide / 2)]);
    }
  }
  LOCKSTEP_UNROLL for (int i = 0; i < kSide; ++i) {
    if (i < columns) store_some(square[i], to.data + (i * to.row_stride), stored);
  }
}

// With `pads`, the rows of `to` are filled up with zeros to whole vectors.
template <typename T>
void transpose_squares(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to, bool pads) {
  constexpr int64_t kSide = kLanes<T>;
  for (int64_t i = 0; i < rows; i += kSide) {
    int64_t j = 0;
    for (; i + kSide <= rows && j + kSide <= columns; j += kSide)
      transpose_square(from.from(i, j), kSide, kSide, to.from(j, i), kSide);
    for (; j < columns; j += kSide)
      transpose_square(from.from(i, j), rows - i, columns - j, to.from(j, i), pads ? kSide : rows - i);
  }
}

// Packs the right factor as [panel][depth][kPanelWidth].
template <typename T>
void pack_right(Matrix<const T> right, int64_t depth, int64_t columns, T* packed) {
  constexpr int64_t kWidth = kPanelWidth<T>;
  if (right.column_stride != 1) {
    for (int64_t j = 0; j < columns; j += kWidth)
      transpose_squares(right.from(0, j).transposed(), std::min(kWidth, columns - j), depth,
                        {packed + (j * depth), kWidth}, /*pads=*/true);
    return;
  }
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t j = 0; j < columns; j += kLanes<T>)
      hn::Store(load_some(right.data + (k * right.row_stride) + j, columns - j), Tag<T>(),
                packed + (j / kWidth * kWidth * depth) + (k * kWidth) + (j % kWidth));
  }
}

template <typename T>
bool packs_left(const Product<T>& product) {
  return product.left.column_stride != 1 || product.left_sums != nullptr;
}

// Packs contiguous columns as [depth][kGroupRows], and adds each row's sum to `sums` unless that is null.
template <typename T>
void pack_left(Matrix<const T> left, int64_t rows, int64_t depth, T* packed, T* sums) {
  for_each_vector<T>(rows, [&](int64_t at, int64_t count) LOCKSTEP_INLINE_LAMBDA {
    auto sum = splat<T>(0);
    for (int64_t k = 0; k < depth; ++k) {
      const auto values = load_some(left.data + (k * left.column_stride) + at, count);
      hn::Store(values, Tag<T>(), packed + (k * kGroupRows) + at);
      sum = hn::Add(sum, values);
    }
    if (sums != nullptr) store_some(hn::Add(sum, load_some(sums + at, count)), sums + at, count);
  });
}

template <typename T>
struct Buffers {
  AlignedArray<T> right = hwy::AllocateAligned<T>(kBlockBytes / sizeof(T));
  AlignedArray<T> left = hwy::AllocateAligned<T>(kGroupRows * kMostPackedDepth);
};

// Multiplies all rows by one block of the right factor. Meanwhile it prefetches the rows that it reads next,
// and towards the end the start of the `next` block.
template <typename T>
void multiply_block(const Product<T>& block, const Product<T>& next) {
  thread_local const Buffers<T> buffers;
  constexpr int64_t kRowsToFetchABlock = 96;
  pack_right(block.right, block.depth, block.columns, buffers.right.get());

  PrefetchQueue upcoming;
  for (int64_t first = 0; first < block.rows; first += kGroupRows) {
    Product<T> group = block;
    group.rows = std::min(kGroupRows, block.rows - first);
    group.left = block.left.from(first, 0);
    group.right = {buffers.right.get(), kPanelWidth<T>};
    group.out = block.out.from(first, 0);
    if (packs_left(block)) {
      pack_left(group.left, group.rows, block.depth, buffers.left.get(),
                block.left_sums != nullptr ? block.left_sums + first : nullptr);
      group.left = {buffers.left.get(), 1, kGroupRows};
    }

    const bool last = first + group.rows == block.rows;
    const Product<T>& following = last ? next : block;
    const int64_t begin = last ? 0 : first + group.rows;
    const int64_t count = std::min(kGroupRows, following.rows - begin);
    upcoming.set(0, region_of(following.left.from(begin, 0), count, following.depth));
    upcoming.set(1, region_of(following.out.from(begin, 0), count, following.columns));
    if (first == std::max<int64_t>(0, block.rows - kRowsToFetchABlock) / kGroupRows * kGroupRows)
      upcoming.set(2, region_of(next.right, next.depth, next.columns));
    multiply_tiles(group, kPanelWidth<T> * block.depth, upcoming);
  }
}

template <typename T>
Product<T> block_at(const Product<T>& product, int64_t column, int64_t k) {
  if (product.rows == 0 || column >= product.columns) return {};
  const int64_t depth =
      piece_length(product.depth, packs_left(product) ? kMostPackedDepth : kMostDepth, kColumnMultiple);
  // With a packed left factor, the result's rows, which every block adds to, need their share of the cache.
  const int64_t bytes = packs_left(product) ? kBlockBytes / 2 : kBlockBytes;
  const int64_t most_columns = bytes / int64_t{sizeof(T)} / depth / kPanelWidth<T> * kPanelWidth<T>;
  const int64_t columns = piece_length(product.columns, most_columns, kPanelWidth<T>);
  return {.rows = product.rows,
          .columns = std::min(columns, product.columns - column),
          .depth = std::min(depth, product.depth - k),
          .left = product.left.from(0, k),
          .right = product.right.from(k, column),
          .out = product.out.from(0, column),
          .accumulates = product.accumulates || k > 0,
          .bias = product.bias != nullptr ? product.bias + column : nullptr,
          .left_sums = column == 0 ? product.left_sums : nullptr};
}

template <typename T>
void multiply_blocks(const Product<T>& product, const Product<T>& next) {
  int64_t column = 0;
  int64_t k = 0;
  for (Product<T> block = block_at(product, 0, 0); block.rows > 0;) {
    k = (k + block.depth) % product.depth;
    if (k == 0) column += block.columns;
    const Product<T> following = block_at(product, column, k);
    multiply_block(block, following.rows > 0 ? following : block_at(next, 0, 0));
    block = following;
  }
}

}  // namespace
}  // namespace lockstep::gemm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::gemm {

template <typename T>
void multiply(const Product<T>& product, const Product<T>& next) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(multiply_blocks<T>)(product, next);
}

template <typename T>
void multiply_in_cache(const Product<T>& product, PrefetchQueue& upcoming) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(multiply_unpacked<T>)(product, upcoming);
}

template <typename T>
void transpose(Matrix<const T> from, std::int64_t rows, std::int64_t columns, Matrix<T> to) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(transpose_squares<T>)(from, rows, columns, to, /*pads=*/false);
}

template void multiply(const Product<float>&, const Product<float>&);
template void multiply(const Product<double>&, const Product<double>&);
template void multiply_in_cache(const Product<float>&, PrefetchQueue&);
template void multiply_in_cache(const Product<double>&, PrefetchQueue&);
template void transpose(Matrix<const float>, std::int64_t, std::int64_t, Matrix<float>);
template void transpose(Matrix<const double>, std::int64_t, std::int64_t, Matrix<double>);

}  // namespace lockstep::gemm
#endif
