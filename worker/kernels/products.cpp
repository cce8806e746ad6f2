#include "worker/kernels/products.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "loader/sample_order.h"
#include "worker/kernels/gemm.h"
#include "worker/kernels/lanes.h"

namespace lockstep {
namespace {

constexpr std::int64_t kLeastMultiplicationsPerThread = 1 << 19;
// Threads get whole tiles.
constexpr std::int64_t kRowUnit = 6;
constexpr std::int64_t kColumnUnit = 64;

bool has_contiguous_rows(const at::Tensor& matrix) { return matrix.stride(1) == 1 || matrix.size(1) == 1; }

at::Tensor with_a_unit_stride(const at::Tensor& matrix) {
  return has_contiguous_rows(matrix) || matrix.stride(0) == 1 ? matrix : matrix.contiguous();
}

template <typename T>
gemm::Matrix<T> matrix_of(const at::Tensor& matrix) {
  return {static_cast<T*>(matrix.data_ptr()), matrix.stride(0),
          has_contiguous_rows(matrix) ? 1 : matrix.stride(1)};
}

Range share_of(std::int64_t total, std::int64_t unit, std::int64_t part, std::int64_t parts) {
  const auto bound = [&](std::int64_t i) {
    return std::min(total, divide_up(total, unit) * i / parts * unit);
  };
  return {bound(part), bound(part + 1) - bound(part)};
}

// A Partition says into how many parts the threads cut each of a product's three dimensions.
struct Partition {
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::int64_t depth = 1;
};

// Returns the partition that gives the busiest thread the least work. Reading or adding an element costs
// about as much as 16 multiplications.
Partition partition_for(std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  const std::int64_t threads =
      std::clamp<std::int64_t>(rows * columns * depth / kLeastMultiplicationsPerThread, 1,
                               at::in_parallel_region() ? 1 : at::get_num_threads());
  const auto cost = [&](const Partition& parts) {
    const std::int64_t m = divide_up(rows, kRowUnit * parts.rows) * kRowUnit;
    const std::int64_t n = std::min(columns, divide_up(columns, kColumnUnit * parts.columns) * kColumnUnit);
    const std::int64_t k = divide_up(depth, parts.depth);
    return (m * n * k) + (16 * (((m + n) * k) + (4 * (parts.depth - 1) * rows * columns)));
  };
  Partition best;
  for (std::int64_t across = 1; across <= threads; ++across)
    best = std::ranges::min(best, {threads / across, across, 1}, {}, cost);
  return threads <= depth ? std::ranges::min(best, {1, 1, threads}, {}, cost) : best;
}

template <typename T>
void multiply_in_parallel(const gemm::Product<T>& whole, const at::Tensor& out, const at::Tensor& left_sums) {
  const Partition parts = partition_for(whole.rows, whole.columns, whole.depth);
  // Each part of the depth after the first writes to a separate partial result.
  const at::Tensor partial =
      parts.depth > 1 ? out.new_zeros({parts.depth - 1, whole.rows, whole.columns}) : at::Tensor();
  const at::Tensor partial_sums =
      parts.depth > 1 ? out.new_zeros({parts.depth - 1, whole.rows}) : at::Tensor();
  at::parallel_for(0, parts.rows * parts.columns * parts.depth, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t part = begin; part < end; ++part) {
      const Range rows = share_of(whole.rows, kRowUnit, part % parts.rows, parts.rows);
      const Range columns =
          share_of(whole.columns, kColumnUnit, part / parts.rows % parts.columns, parts.columns);
      const Range depth = share_of(whole.depth, 1, part % parts.depth, parts.depth);
      const bool sums = whole.left_sums != nullptr && columns.begin == 0;
      gemm::Product<T> piece{rows.size,
                             columns.size,
                             depth.size,
                             whole.left.from(rows.begin, depth.begin),
                             whole.right.from(depth.begin, columns.begin),
                             whole.out.from(rows.begin, columns.begin),
                             whole.accumulates,
                             whole.bias != nullptr ? whole.bias + columns.begin : nullptr,
                             sums ? whole.left_sums + rows.begin : nullptr};
      if (depth.begin > 0) {
        piece.out = {partial.data_ptr<T>() + ((part - 1) * partial.stride(0)), whole.columns};
        piece.bias = nullptr;
        if (sums) piece.left_sums = partial_sums.data_ptr<T>() + ((part - 1) * whole.rows);
      }
      gemm::multiply(piece);
    }
  });
  if (parts.depth == 1) return;
  out.add_(partial.sum(0));
  if (left_sums.defined()) left_sums.add_(partial_sums.sum(0));
}

}  // namespace

bool suits_native_kernels(at::TensorList tensors) {
  const at::ScalarType type = tensors[0].scalar_type();
  return (type == at::kFloat || type == at::kDouble) && lanes::count<float>() >= lanes::kLeast &&
         std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
           return !tensor.defined() ||
                  (tensor.is_cpu() && tensor.scalar_type() == type && tensor.numel() > 0 && !tensor.is_neg());
         });
}

void multiply_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                   const ProductOptions& options) {
  if (!has_contiguous_rows(out)) {
    multiply_into(out.t(), right.t(), left.t(), {options.accumulates});
    if (options.bias.defined() && !options.accumulates) out.add_(options.bias);
    if (options.left_sums.defined()) options.left_sums.add_(left.sum(1));
    return;
  }
  const bool needs_columns = options.left_sums.defined() && left.stride(0) != 1;
  const at::Tensor a = needs_columns ? left.t().contiguous().t() : with_a_unit_stride(left);
  const at::Tensor b = with_a_unit_stride(right);
  const at::Tensor bias = options.bias.defined() ? options.bias.contiguous() : at::Tensor();
  with_element_type(out, [&]<typename T>(T) {
    const auto data_of = [](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
    };
    multiply_in_parallel<T>(
        {out.size(0), out.size(1), a.size(1), matrix_of<T>(a), matrix_of<T>(b), matrix_of<T>(out),
         options.accumulates, data_of(bias), data_of(options.left_sums)},
        out, options.left_sums);
  });
}

}  // namespace lockstep
