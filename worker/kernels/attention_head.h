#pragma once

#include <span>

#include "worker/kernels/gemm.h"

// These functions run attention on one thread, for one key/value head and the query heads that share it. T is
// float or double. Every matrix has contiguous rows.
namespace lockstep::attention_head {

using gemm::Matrix;

// Heads holds a matrix for each query head.
template <typename T>
struct Heads {
  Matrix<T> first{};  // The data pointer is null if the tensor is absent.
  std::int64_t stride = 0;

  Matrix<T> operator[](std::int64_t head) const { return {first.data + (head * stride), first.row_stride}; }
  explicit operator bool() const { return first.data != nullptr; }
};

template <typename T>
struct Gradients {
  Heads<const T> output;
  Heads<T> query;
  Matrix<T> key;
  Matrix<T> value;
  Heads<T> bias;  // The bias gradient is optional, and must start as zeros.
};

template <typename T>
struct Args {
  std::int64_t heads;
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t key_size;
  std::int64_t value_size;
  T scale;
  bool causal;
  double dropout;
  std::uint64_t noise_key;
  std::int64_t first_score;  // Dropout numbers this job's scores from this global index.
  Heads<const T> query;
  Matrix<const T> key;
  Matrix<const T> value;
  Heads<const bool> seen;
  Heads<const T> bias;
  Heads<T> output;
  Heads<T> normalisers;    // [queries, 2]: largest score, and 1 / sum of exponentials
  Gradients<T> gradients;  // Only backward uses the gradients.
};

// Writes the outputs and the normalisers, which backward reads.
template <typename T>
void forward(std::span<const Args<T>> jobs);

template <typename T>
void backward(std::span<const Args<T>> jobs);

}  // namespace lockstep::attention_head
