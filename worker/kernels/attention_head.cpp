#include "worker/kernels/attention_head.h"

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "loader/sample_order.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/attention_head.cpp"
#include <hwy/foreach_target.h>  // Highway re-includes this file for each instruction set.

#include "worker/kernels/vectors-inl.h"

// This file follows FlashAttention (Dao and others, 2022): the softmax is rescaled from one block of keys to
// the next, and backward recomputes the scores.
HWY_BEFORE_NAMESPACE();
namespace lockstep::attention_head::HWY_NAMESPACE {
namespace {

using namespace vectors::HWY_NAMESPACE;
using std::int64_t;

constexpr int64_t kBlockQueries = 48;
constexpr int64_t kBlockKeys = 256;

template <typename T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

int64_t padded(int64_t columns) { return divide_up(columns, gemm::kColumnMultiple) * gemm::kColumnMultiple; }

// Scratch holds compact copies, which stay in the cache however far apart the tensors' rows are.
template <typename T>
class Scratch {
 public:
  // A row has an odd number of cache lines, so that a column is spread over the cache's sets.
  Matrix<T> matrix(int64_t rows, int64_t columns) {
    const int64_t stride = padded(columns) | gemm::kColumnMultiple;
    return {memory_.emplace_back(hwy::AllocateAligned<T>(rows * stride)).get(), stride};
  }

  // Transposes `from` by blocks of keys. Block b starts at row b x size, and has a column for each key.
  Matrix<T> transposed_blocks(Matrix<const T> from, int64_t keys, int64_t size) {
    const Matrix<T> to = matrix(divide_up(keys, kBlockKeys) * size, std::min(keys, kBlockKeys));
    for (int64_t first = 0; first < keys; first += kBlockKeys) {
      const int64_t count = std::min(kBlockKeys, keys - first);
      const Matrix<T> block = to.from(first / kBlockKeys * size, 0);
      for (int64_t row = 0; row < size && count < padded(count); ++row)
        std::fill_n(block.from(row, padded(count) - gemm::kColumnMultiple).data, gemm::kColumnMultiple, 0);
      gemm::transpose(from.from(first, 0), count, size, block);
    }
    return to;
  }

 private:
  std::vector<AlignedArray<T>> memory_;
};

// Copies a matrix into scratch memory, and pads its rows with zeros.
template <typename T>
Matrix<T> copy_in(Matrix<const T> from, int64_t rows, int64_t columns, Matrix<T> to, T factor = 1) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; at < padded(columns); at += kLanes<T>) {
      const auto values = at < columns ? load_some(from.from(row, at).data, columns - at) : splat<T>(0);
      hn::Store(hn::Mul(values, splat(factor)), Tag<T>(), to.from(row, at).data);
    }
  }
  return to;
}

template <typename T>
HWY_INLINE void scale_row(const T* from, int64_t length, T factor, T* to) {
  for_each_vector<T>(length, [&](int64_t at, int64_t count) LOCKSTEP_INLINE_LAMBDA {
    store_some(hn::Mul(load_some(from + at, count), splat(factor)), to + at, count);
  });
}

template <typename T>
void copy_out(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to, T factor = 1) {
  for (int64_t row = 0; row < rows; ++row)
    scale_row<T>(from.from(row, 0).data, columns, factor, to.from(row, 0).data);
}

template <typename T>
Matrix<T> cleared(Matrix<T> matrix, int64_t rows) {
  std::fill_n(matrix.data, rows * matrix.row_stride, 0);
  return matrix;
}

// A QueryBlock is a range of one head's queries.
template <typename T>
struct QueryBlock {
  const Args<T>& args;
  int64_t head;
  Range queries;

  // Calls `visit` with each block's part of the keys that any of the queries sees.
  void for_each_key_block(const auto& visit) const {
    int64_t begin = args.seen ? args.keys : 0;
    int64_t end = args.seen ? 0 : args.keys;
    for (int64_t i = 0; args.seen && i < queries.size; ++i) {
      const bool* const row = args.seen[head].from(queries.begin + i, 0).data;
      if (const void* first = std::memchr(row, 1, begin)) begin = static_cast<const bool*>(first) - row;
      if (const void* last = ::memrchr(row + end, 1, args.keys - end))
        end = static_cast<const bool*>(last) - row + 1;
    }
    if (args.causal) end = std::min(end, queries.begin + queries.size);
    if (begin >= end) return;
    for (begin -= begin % gemm::kColumnMultiple; begin < end; begin += kBlockKeys - (begin % kBlockKeys))
      visit(Range{begin, std::min(kBlockKeys - (begin % kBlockKeys), end - begin)});
  }

  // Masks one query's scores, pads them to whole vectors with -inf, and returns the largest.
  HWY_INLINE T mask(int64_t i, Range keys, T* scores) const {
    constexpr Tag<T> kTag;
    const int64_t query = queries.begin + i;
    const int64_t visible = args.causal ? std::min(keys.size, query + 1 - keys.begin) : keys.size;
    const T* const bias = args.bias ? args.bias[head].from(query, keys.begin).data : nullptr;
    const bool* const seen = args.seen ? args.seen[head].from(query, keys.begin).data : nullptr;
    auto largest = splat(kHidden<T>);
    for_each_vector<T>(keys.size, [&](int64_t at, int64_t count) LOCKSTEP_INLINE_LAMBDA {
      auto x = hn::Load(kTag, scores + at);
      if (bias != nullptr) x = hn::Add(x, load_some(bias + at, count));
      if (seen != nullptr) x = hn::IfThenElse(load_flags<T>(seen + at, count), x, splat(kHidden<T>));
      if (visible < at + kLanes<T>)
        x = hn::IfThenElse(hn::FirstN(kTag, std::max<int64_t>(visible - at, 0)), x, splat(kHidden<T>));
      hn::Store(x, kTag, scores + at);
      largest = hn::Max(largest, x);
    });
    return hn::ReduceMax(kTag, largest);
  }

  HWY_INLINE Vector<T> noise(int64_t i, int64_t key) const {
    const int64_t score = args.first_score + (((head * args.queries) + queries.begin + i) * args.keys) + key;
    return dropout_factors<T>(args.noise_key, score, args.dropout);
  }
};

template <typename T>
void for_each_query_block(const Args<T>& args, const auto& visit) {
  for (int64_t head = 0; head < args.heads; ++head) {
    for (int64_t first = 0; first < args.queries; first += kBlockQueries)
      visit(QueryBlock<T>{args, head, {first, std::min(kBlockQueries, args.queries - first)}});
  }
}

template <typename T>
Matrix<const T> block_of(Matrix<T> transposed_blocks, Range keys, int64_t size) {
  return transposed_blocks.from(keys.begin / kBlockKeys * size, keys.begin % kBlockKeys);
}

template <typename T>
void attend(const Args<T>& args, PrefetchQueue upcoming) {
  constexpr Tag<T> kTag;
  Scratch<T> scratch;
  const Matrix<T> key_t = scratch.transposed_blocks(args.key, args.keys, args.key_size);
  const Matrix<T> value =
      copy_in(args.value, args.keys, args.value_size, scratch.matrix(args.keys, args.value_size));
  const Matrix<T> query = scratch.matrix(kBlockQueries, args.key_size);
  const Matrix<T> scores = scratch.matrix(kBlockQueries, std::min(args.keys, kBlockKeys));
  const Matrix<T> output = scratch.matrix(kBlockQueries, args.value_size);

  for_each_query_block(args, [&](const QueryBlock<T>& block) HWY_ATTR {
    const auto [first, rows] = block.queries;
    copy_in(args.query[block.head].from(first, 0), rows, args.key_size, query, args.scale);
    cleared(output, rows);
    std::array<T, kBlockQueries> largest{};
    std::array<T, kBlockQueries> sums{};
    largest.fill(std::numeric_limits<T>::lowest());
    block.for_each_key_block([&](Range keys) HWY_ATTR {
      gemm::multiply_in_cache<T>(
          {rows, keys.size, args.key_size, query, block_of(key_t, keys, args.key_size), scores}, upcoming);
      std::array<T, kBlockQueries> before = largest;
      for (int64_t i = 0; i < rows; ++i)
        largest[i] = std::max(largest[i], block.mask(i, keys, scores.from(i, 0).data));
      for (int64_t i = 0; i < rows; ++i) {
        if (sums[i] != 0 && largest[i] != before[i]) {
          const T correction = std::exp(before[i] - largest[i]);
          sums[i] *= correction;
          scale_row<T>(output.from(i, 0).data, args.value_size, correction, output.from(i, 0).data);
        }
        auto sum = hn::Zero(kTag);
        T* const row = scores.from(i, 0).data;
        for (int64_t at = 0; at < keys.size; at += kLanes<T>) {
          const auto weight = exp_of_negative<T>(hn::Sub(hn::Load(kTag, row + at), splat(largest[i])));
          sum = hn::Add(sum, weight);
          hn::Store(args.dropout > 0 ? hn::Mul(weight, block.noise(i, keys.begin + at)) : weight, kTag,
                    row + at);
        }
        sums[i] += hn::ReduceSum(kTag, sum);
      }
      gemm::multiply_in_cache<T>(
          {rows, args.value_size, keys.size, scores, value.from(keys.begin, 0), output, true}, upcoming);
    });
    for (int64_t i = 0; i < rows; ++i) {
      T* const normalisers = args.normalisers[block.head].from(first + i, 0).data;
      normalisers[0] = largest[i];
      // A query that sees no key gives zeros, as in LibTorch.
      normalisers[1] = sums[i] == 0 ? 0 : 1 / sums[i];
      scale_row<T>(output.from(i, 0).data, args.value_size, normalisers[1],
                   args.output[block.head].from(first + i, 0).data);
    }
  });
}

template <typename T>
HWY_INLINE T dot(const T* a, const T* b, int64_t length) {
  auto sum = splat<T>(0);
  for_each_vector<T>(length, [&](int64_t at, int64_t count) LOCKSTEP_INLINE_LAMBDA {
    sum = hn::MulAdd(load_some(a + at, count), load_some(b + at, count), sum);
  });
  return hn::ReduceSum(Tag<T>(), sum);
}

template <typename T>
void differentiate(const Args<T>& args, PrefetchQueue upcoming) {
  const Gradients<T>& gradients = args.gradients;
  constexpr Tag<T> kTag;
  Scratch<T> scratch;
  const Matrix<T> key = copy_in(args.key, args.keys, args.key_size, scratch.matrix(args.keys, args.key_size));
  const Matrix<T> key_t = scratch.transposed_blocks(key, args.keys, args.key_size);
  const Matrix<T> value_t = scratch.transposed_blocks(args.value, args.keys, args.value_size);
  const Matrix<T> query = scratch.matrix(kBlockQueries, args.key_size);
  const Matrix<T> weights = scratch.matrix(kBlockQueries, std::min(args.keys, kBlockKeys));
  const Matrix<T> of_key = cleared(scratch.matrix(args.keys, args.key_size), args.keys);
  const Matrix<T> of_value = cleared(scratch.matrix(args.keys, args.value_size), args.keys);
  const Matrix<T> of_query = scratch.matrix(kBlockQueries, args.key_size);
  const Matrix<T> of_scores = scratch.matrix(kBlockQueries, std::min(args.keys, kBlockKeys));
  const Matrix<T> of_output = scratch.matrix(kBlockQueries, args.value_size);

  for_each_query_block(args, [&](const QueryBlock<T>& block) HWY_ATTR {
    const auto [first, rows] = block.queries;
    const int64_t head = block.head;
    copy_in(args.query[head].from(first, 0), rows, args.key_size, query, args.scale);
    copy_in(gradients.output[head].from(first, 0), rows, args.value_size, of_output);
    cleared(of_query, rows);
    std::array<T, kBlockQueries> expected{};  // softmax-weighted mean of the attention weights' gradients
    for (int64_t i = 0; i < rows; ++i)
      expected[i] =
          dot<T>(of_output.from(i, 0).data, args.output[head].from(first + i, 0).data, args.value_size);

    block.for_each_key_block([&](Range keys) HWY_ATTR {
      gemm::multiply_in_cache<T>(
          {rows, keys.size, args.key_size, query, block_of(key_t, keys, args.key_size), weights}, upcoming);
      gemm::multiply_in_cache<T>(
          {rows, keys.size, args.value_size, of_output, block_of(value_t, keys, args.value_size), of_scores},
          upcoming);
      for (int64_t i = 0; i < rows; ++i) {
        T* const row = weights.from(i, 0).data;
        T* const of_row = of_scores.from(i, 0).data;
        const T* const normalisers = args.normalisers[head].from(first + i, 0).data;
        const auto largest = splat(normalisers[0]);
        const auto share = splat(normalisers[1]);
        block.mask(i, keys, row);
        for (int64_t at = 0; at < keys.size; at += kLanes<T>) {
          const auto weight = hn::Mul(share, exp_of_negative<T>(hn::Sub(hn::Load(kTag, row + at), largest)));
          const auto noise = args.dropout > 0 ? block.noise(i, keys.begin + at) : splat<T>(1);
          hn::Store(hn::Mul(weight, noise), kTag, row + at);
          hn::Store(hn::Mul(weight, hn::MulSub(hn::Load(kTag, of_row + at), noise, splat(expected[i]))), kTag,
                    of_row + at);
        }
      }
      if (gradients.bias) copy_out(of_scores, rows, keys.size, gradients.bias[head].from(first, keys.begin));
      gemm::multiply_in_cache<T>({keys.size, args.value_size, rows, weights.transposed(), of_output,
                                  of_value.from(keys.begin, 0), true},
                                 upcoming);
      gemm::multiply_in_cache<T>(
          {keys.size, args.key_size, rows, of_scores.transposed(), query, of_key.from(keys.begin, 0), true},
          upcoming);
      gemm::multiply_in_cache<T>(
          {rows, args.key_size, keys.size, of_scores, key.from(keys.begin, 0), of_query, true}, upcoming);
    });
    copy_out(of_query, rows, args.key_size, gradients.query[head].from(first, 0), args.scale);
  });
  copy_out(of_key, args.keys, args.key_size, gradients.key);
  copy_out(of_value, args.keys, args.value_size, gradients.value);
}

}  // namespace
}  // namespace lockstep::attention_head::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::attention_head {

namespace {

// A head's rows are short and far apart, so the hardware prefetcher misses them. With many keys, prefetching
// does not matter, and a job's tensors would not fit the cache.
template <typename T>
PrefetchQueue tensors_of_next(std::span<const Args<T>> jobs, std::size_t current) {
  constexpr std::int64_t kMostBytes = 96 << 10;  // per tensor
  PrefetchQueue upcoming;
  if (current + 1 == jobs.size()) return upcoming;
  const Args<T>& args = jobs[current + 1];
  std::size_t count = 0;
  const auto add = [&](Matrix<const T> matrix, std::int64_t rows, std::int64_t columns) {
    if (matrix.data != nullptr && rows * columns * std::int64_t{sizeof(T)} <= kMostBytes)
      upcoming.set(count++, gemm::region_of(matrix, rows, columns));
  };
  add(args.key, args.keys, args.key_size);
  add(args.value, args.keys, args.value_size);
  add(args.query.first, args.queries, args.key_size);
  add(args.output.first, args.queries, args.value_size);
  add(args.gradients.output.first, args.queries, args.value_size);
  add(args.gradients.query.first, args.queries, args.key_size);
  add(args.gradients.key, args.keys, args.key_size);
  add(args.gradients.value, args.keys, args.value_size);
  return upcoming;
}

}  // namespace

template <typename T>
void forward(std::span<const Args<T>> jobs) {
  HWY_EXPORT_T(Table, attend<T>);
  for (std::size_t i = 0; i < jobs.size(); ++i)
    HWY_DYNAMIC_DISPATCH_T(Table)(jobs[i], tensors_of_next(jobs, i));
}

template <typename T>
void backward(std::span<const Args<T>> jobs) {
  HWY_EXPORT_T(Table, differentiate<T>);
  for (std::size_t i = 0; i < jobs.size(); ++i)
    HWY_DYNAMIC_DISPATCH_T(Table)(jobs[i], tensors_of_next(jobs, i));
}

template void forward(std::span<const Args<float>>);
template void forward(std::span<const Args<double>>);
template void backward(std::span<const Args<float>>);
template void backward(std::span<const Args<double>>);

}  // namespace lockstep::attention_head
#endif
