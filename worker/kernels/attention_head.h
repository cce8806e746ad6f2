#pragma once

#include <span>

#include "worker/kernels/gemm.h"

// Attention for one head of keys and values, and the heads of queries that share it, on one thread. T is
// float or double. Every matrix has contiguous rows.
namespace lockstep::attention_head {

using gemm::Matrix;

// A matrix for each head of queries.
template <typename T>
struct Heads {
  Matrix<T> first{};  // its data is null for none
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
  Heads<T> bias;  // if any, zeros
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
  std::int64_t first_score;  // numbers this job's scores among all, for dropout
  Heads<const T> query;
  Matrix<const T> key;
  Matrix<const T> value;
  Heads<const bool> seen;
  Heads<const T> bias;
  Heads<T> output;
  Heads<T> normalisers;    // for each query, its largest score, and 1 / the sum of its exponentials
  Gradients<T> gradients;  // only in backward
};

// Writes the outputs and the normalisers, which backward reads.
template <typename T>
void forward(std::span<const Args<T>> jobs);

template <typename T>
void backward(std::span<const Args<T>> jobs);

}  // namespace lockstep::attention_head
