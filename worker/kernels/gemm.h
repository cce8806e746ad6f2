#pragma once

#include <cstdint>

#include "worker/kernels/prefetch_queue.h"

// These matrix products run on one thread, with the processor's widest instruction set. T is float or double.
namespace lockstep::gemm {

// One of a Matrix's two strides must be 1.
template <typename T>
struct Matrix {
  T* data;
  std::int64_t row_stride;
  std::int64_t column_stride = 1;

  Matrix from(std::int64_t row, std::int64_t column) const {
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  operator Matrix<const T>() const { return {data, row_stride, column_stride}; }
};

template <typename T>
PrefetchQueue::Region region_of(Matrix<T> matrix, std::int64_t rows, std::int64_t columns) {
  constexpr auto kSize = static_cast<std::int64_t>(sizeof(T));
  if (matrix.column_stride == 1) return {matrix.data, rows, columns * kSize, matrix.row_stride * kSize};
  return {matrix.data, columns, rows * kSize, matrix.column_stride * kSize};
}

// A Product is out = left x right. An element's rounding depends on the depth, not on other rows or columns.
template <typename T>
struct Product {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;  // at least 1
  Matrix<const T> left;
  Matrix<const T> right;
  Matrix<T> out;  // The rows of `out` are contiguous.
  bool accumulates = false;
  const T* bias = nullptr;  // The bias has a value per column, and is ignored with `accumulates`.
  T* left_sums = nullptr;   // Each row's sum of `left` is added here. `left` needs contiguous columns.
};

// Computes `product`, and prefetches for `next` towards the end.
template <typename T>
void multiply(const Product<T>& product, const Product<T>& next = {});

constexpr std::int64_t kColumnMultiple = 16;

// Multiplies without packing or `left_sums`, and prefetches `upcoming` meanwhile. The rows of `right` are
// contiguous, and may be read up to a whole multiple of kColumnMultiple.
template <typename T>
void multiply_in_cache(const Product<T>& product, PrefetchQueue& upcoming);

// `to` gets the transpose of `from`, which has `rows` x `columns`. The rows of both are contiguous.
template <typename T>
void transpose(Matrix<const T> from, std::int64_t rows, std::int64_t columns, Matrix<T> to);

}  // namespace lockstep::gemm
