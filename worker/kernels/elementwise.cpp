#include "worker/kernels/elementwise.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "worker/core/parallel_for.h"
#include "worker/kernels/sweep.h"

namespace lockstep {
namespace {

constexpr std::int64_t kLeastElementsPerThread = 1 << 15;
// A single long row is cut into rows of this length, since tiles and threads need several rows.
constexpr std::int64_t kRowLength = 128;
constexpr std::int64_t kMostLanes = 16;

// Returns the tensor's strides in the layout's order, with 0 where the tensor is broadcast.
sweep::Dimensions strides_in(const Layout& layout, const at::Tensor& tensor) {
  sweep::Dimensions strides;
  for (const std::int64_t dimension : layout.order()) {
    const std::int64_t tensor_dim = dimension + tensor.dim() - std::ssize(layout.sizes());
    strides.push_back(tensor_dim >= 0 && tensor.size(tensor_dim) > 1 ? tensor.stride(tensor_dim) : 0);
  }
  return strides;
}

template <typename T>
void for_each_operand(sweep::Args<T>& args, const auto& visit) {
  std::ranges::for_each(args.inputs, visit);
  std::ranges::for_each(args.outputs, visit);
  std::ranges::for_each(args.sums, visit);
}

// Merges adjacent dimensions that every operand can step through with a single stride.
template <typename T>
void coalesce(sweep::Args<T>& args) {
  sweep::Dimensions& sizes = args.sizes;
  const auto erase = [&](std::size_t d) {
    sizes.erase(sizes.begin() + d);
    for_each_operand(args, [d](auto& operand) { operand.strides.erase(operand.strides.begin() + d); });
  };
  for (std::size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] == 1) erase(d);
  }
  for (std::size_t d = sizes.size(); d-- > 1;) {
    bool joins = true;
    for_each_operand(args, [&](auto& operand) {
      joins = joins && operand.strides[d] == operand.strides[d - 1] * sizes[d - 1];
    });
    if (!joins) continue;
    sizes[d - 1] *= sizes[d];
    erase(d);
  }
  if (sizes.size() >= 2) return;
  sizes.resize(2, 1);
  for_each_operand(args, [](auto& operand) { operand.strides.resize(2, 0); });
}

// Returns the remainder after a job's single row is cut into rows of kRowLength.
template <typename T>
sweep::Args<T> end_of_row(sweep::Args<T> args) {
  args.first = args.sizes[0] / kRowLength * kRowLength;
  args.sizes[0] -= args.first;
  for_each_operand(args, [&](auto& operand) { operand.data += args.first * operand.strides[0]; });
  return args;
}

template <typename T>
void run_in_parallel(const sweep::Args<T>& args, const Tensors& sums) {
  const sweep::Dimensions& sizes = args.sizes;
  const std::int64_t rows = c10::multiply_integers(sizes) / sizes[0];
  // Each part but the first needs private sums, whose cost must not outweigh its work.
  std::int64_t least_elements = kLeastElementsPerThread;
  for (const at::Tensor& sum : sums) least_elements = std::max(least_elements, 2 * sum.numel());
  const std::int64_t parts = std::clamp<std::int64_t>(rows * sizes[0] / least_elements, 1,
                                                      std::min<std::int64_t>(rows, at::get_num_threads()));
  std::vector<sweep::Args<T>> jobs(parts, args);
  Tensors part_sums;
  for (std::int64_t part = 1; part < parts; ++part) {
    for (std::size_t i = 0; i < sums.size(); ++i)
      jobs[part].sums[i].data = part_sums.emplace_back(at::zeros_like(sums[i])).template data_ptr<double>();
  }
  at::parallel_for(0, parts, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t part = begin; part < end; ++part) {
      const std::int64_t first = rows * part / parts;
      sweep::run(jobs[part], {first, (rows * (part + 1) / parts) - first});
    }
  });
  for (std::size_t i = 0; i < part_sums.size(); ++i) sums[i % sums.size()].add_(part_sums[i]);
}

// Returns how many short rows to join to fill whole vectors. Alone, 8 or 24 channels would waste lanes.
template <typename T>
std::int64_t rows_to_join(sweep::Args<T>& args) {
  const std::int64_t width = args.sizes[0];
  bool can_join =
      args.sizes.size() == 2 && width < kRowLength && width * args.sizes[1] > kLeastElementsPerThread;
  for_each_operand(args, [&](const auto& operand) {
    can_join = can_join && (operand.strides[1] == 0 || operand.strides[1] == operand.strides[0] * width);
  });
  return can_join ? std::gcd(args.sizes[1], kMostLanes / std::gcd(width, kMostLanes)) : 1;
}

// Operands that have one value for each column are repeated for each of the `joined` rows.
template <typename T>
void run_joined(sweep::Args<T> args, const Tensors& sums, std::int64_t joined) {
  const std::int64_t width = args.sizes[0];
  const auto is_by_column = [](const auto& operand) {
    return operand.strides[0] != 0 && operand.strides[1] == 0;
  };
  std::vector<std::vector<T>> repeated;
  for (sweep::Operand<const T*>& input : args.inputs | std::views::filter(is_by_column)) {
    std::vector<T>& tiled = repeated.emplace_back(joined * width);
    for (std::int64_t i = 0; i < joined * width; ++i) tiled[i] = input.data[i % width * input.strides[0]];
    input = {input.step, tiled.data(), {1, 0}};
  }
  Tensors wide = sums;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (!is_by_column(args.sums[i])) continue;
    wide[i] = sums[i].new_zeros({joined, width});
    args.sums[i].data = wide[i].data_ptr<double>();
  }
  args.sizes = {joined * width, args.sizes[1] / joined};
  for_each_operand(args, [joined](auto& operand) { operand.strides[1] *= joined; });
  run_in_parallel(args, wide);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (is_by_column(args.sums[i])) sums[i].as_strided({width}, {1}).add_(wide[i].sum(0));
  }
}

template <typename T>
Tensors evaluate_as(const Formula& formula, const Layout& layout, const Tensors& inputs,
                    const std::vector<Wanted>& wanted, std::uint64_t key) {
  sweep::Args<T> args{.formula = &formula, .key = key};
  for (const std::int64_t dimension : layout.order()) args.sizes.push_back(layout.sizes()[dimension]);

  Tensors results;
  Tensors sums;
  std::vector<int> steps;
  for (const auto& [step, summed_to, into] : wanted) {
    const auto same = std::ranges::find(args.outputs, step, &sweep::Operand<T*>::step);
    if (summed_to) {
      const at::Tensor& sum = sums.emplace_back(layout.empty(*summed_to, at::kDouble).zero_());
      args.sums.push_back({step, sum.data_ptr<double>(), strides_in(layout, sum)});
      results.push_back(sum);
    } else if (const Formula::Step& given = formula.steps()[step]; given.op == Formula::Op::kInput) {
      // A wanted step may be an input, as when an addition passes its gradient on.
      results.push_back(inputs[static_cast<std::size_t>(given.number)]);
      continue;
    } else if (same != args.outputs.end()) {
      results.push_back(*std::ranges::find(results, same->data,
                                           [](const at::Tensor& result) { return result.data_ptr(); }));
    } else {
      results.push_back(into.defined() ? into : layout.empty(layout.sizes(), c10::CppTypeToScalarType<T>()));
      args.outputs.push_back({step, results.back().data_ptr<T>(), strides_in(layout, results.back())});
    }
    steps.push_back(step);
  }
  if (steps.empty()) return results;

  const std::vector<bool> needed = formula.needed_for(steps);
  for (std::size_t i = 0; const int step : formula.inputs()) {
    if (needed[step])
      args.inputs.push_back({step, inputs.at(i).const_data_ptr<T>(), strides_in(layout, inputs[i])});
    ++i;
  }
  coalesce(args);
  if (args.sizes[1] == 1 && args.sizes[0] > kRowLength) {
    if (args.sizes[0] % kRowLength > 0) sweep::run(end_of_row(args), {0, 1});
    args.sizes = {kRowLength, args.sizes[0] / kRowLength};
    for_each_operand(args, [](auto& operand) { operand.strides[1] = operand.strides[0] * kRowLength; });
  }
  const std::int64_t joined = rows_to_join(args);
  joined > 1 ? run_joined(args, sums, joined) : run_in_parallel(args, sums);
  return results;
}

}  // namespace

Layout::Layout(const at::Tensor& like) : sizes_(like.sizes().vec()), order_(like.dim()) {
  std::iota(order_.rbegin(), order_.rend(), 0);
  const auto stride = [&](std::int64_t d) { return like.stride(d) > 0 ? like.stride(d) : INT64_MAX; };
  std::ranges::stable_sort(order_, {}, stride);
}

at::Tensor Layout::empty(at::IntArrayRef shape, at::ScalarType type) const {
  Shape strides(shape.size());
  std::int64_t stride = 1;
  for (const std::int64_t dimension : order_) {
    const std::int64_t shape_dim = dimension + std::ssize(shape) - std::ssize(sizes_);
    if (shape_dim >= 0) strides[shape_dim] = std::exchange(stride, stride * shape[shape_dim]);
  }
  return at::empty_strided(shape, strides, type);
}

Tensors evaluate(const Formula& formula, const Layout& layout, const Tensors& inputs,
                 const std::vector<Wanted>& wanted, std::uint64_t key) {
  const bool is_double = std::ranges::find_if(inputs, &at::Tensor::defined)->scalar_type() == at::kDouble;
  return (is_double ? evaluate_as<double> : evaluate_as<float>)(formula, layout, inputs, wanted, key);
}

std::uint64_t draw_noise_key() {
  at::Generator generator = current_generator(at::kCPU);
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

}  // namespace lockstep
