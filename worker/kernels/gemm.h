#pragma once

#include <cstdint>

#include "worker/kernels/prefetch_queue.h"

// Matrix products on one thread, with the widest instruction set of this processor. T is float or double.
namespace lockstep::gemm {

// One of the two strides is 1.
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

// out = left x right. An element's bits depend on the depth alone, and not on the other rows and columns.
template <typename T>
struct Product {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;  // at least 1
  Matrix<const T> left;
  Matrix<const T> right;
  Matrix<T> out;  // its rows are contiguous
  bool accumulates = false;
  const T* bias = nullptr;  // for each column, unless it accumulates
  T* left_sums = nullptr;   // gains the sum of each row of `left`, whose columns must be contiguous
};

// It ends by prefetching for the `next` one.
template <typename T>
void multiply(const Product<T>& product, const Product<T>& next = {});

constexpr std::int64_t kColumnMultiple = 16;

// Without packing, and without `left_sums`; meanwhile it prefetches what is `upcoming`. The rows of `right`
// are contiguous, and may be read up to a whole multiple of kColumnMultiple.
template <typename T>
void multiply_in_cache(const Product<T>& product, PrefetchQueue& upcoming);

// `to` gets the transpose of `from`, which has `rows` x `columns`. The rows of both are contiguous.
template <typename T>
void transpose(Matrix<const T> from, std::int64_t rows, std::int64_t columns, Matrix<T> to);

}  // namespace lockstep::gemm
