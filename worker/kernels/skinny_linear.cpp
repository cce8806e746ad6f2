#include "worker/kernels/skinny_linear.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "loader/sample_order.h"
#include "worker/kernels/gradient_buffers.h"
#include "worker/kernels/lanes.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr std::int64_t kLeastWeights = 1 << 20;
constexpr std::int64_t kMostSamples = 64;
constexpr std::int64_t kInputMultiple = 16;
// The weights are read in blocks of this size, so that the samples of a block's columns stay in the cache.
constexpr std::int64_t kRows = 12;
constexpr std::int64_t kColumns = 1024;

std::vector<std::int32_t> steps(std::int64_t count, std::int64_t step) {
  std::vector<std::int32_t> offsets(count);
  for (std::int64_t i = 0; i < count; ++i) offsets[i] = static_cast<std::int32_t>(i * step);
  return offsets;
}

// A Transposed has a row for each feature, with the samples along it in whole tiles of vectors.
template <typename T>
struct Transposed {
  Transposed(std::int64_t samples, std::int64_t features, const at::Tensor& like)
      : vectors(divide_up(samples, lanes::kTile * lanes::count<T>()) * lanes::kTile),
        storage(like.new_zeros({features, vectors * lanes::count<T>()})),
        logical(storage.narrow(1, 0, samples).t()),
        rows(steps(features, vectors)),
        positions(steps(vectors, 1)) {}
  explicit Transposed(const at::Tensor& values) : Transposed(values.size(0), values.size(1), values) {
    logical.copy_(values);
  }

  lanes::Matrix<T> part(Range range) const {
    return {static_cast<T*>(storage.data_ptr()), std::span(rows).subspan(range.begin, range.size), positions};
  }

  std::int64_t vectors;
  at::Tensor storage;
  at::Tensor logical;  // [samples, features]
  std::vector<std::int32_t> rows;
  std::vector<std::int32_t> positions;
};

void for_each_piece(Range whole, std::int64_t length, const auto& action) {
  for (std::int64_t at = 0; at < whole.size; at += length)
    action(Range{whole.begin + at, std::min(length, whole.size - at)});
}

// Calls `action` on each thread with its share of `total`, in whole pieces of `length`.
void in_parallel(std::int64_t total, std::int64_t length, const auto& action) {
  at::parallel_for(0, divide_up(total, length), 1, [&](std::int64_t begin, std::int64_t end) {
    action(Range{begin * length, std::min(total, end * length) - (begin * length)});
  });
}

template <typename T>
at::Tensor output_of(const at::Tensor& input, const at::Tensor& weight) {
  const std::int64_t width = weight.size(1);
  const Transposed<T> x(input);
  const Transposed<T> y(input.size(0), weight.size(0), input);
  in_parallel(weight.size(0), kRows, [&](Range share) {
    for_each_piece({0, width}, kColumns, [&](Range columns) {
      for_each_piece(share, kRows, [&](Range rows) {
        lanes::multiply<T>({weight.const_data_ptr<T>() + (rows.begin * width) + columns.begin, width, 1},
                           x.part(columns), y.part(rows));
      });
    });
  });
  return y.logical.clone(at::MemoryFormat::Contiguous);
}

template <typename T>
at::Tensor input_gradient_of(const Transposed<T>& dy, const at::Tensor& weight) {
  const std::int64_t width = weight.size(1);
  const Transposed<T> dx(dy.logical.size(0), width, weight);
  in_parallel(width, kInputMultiple, [&](Range share) {
    for_each_piece(share, kColumns, [&](Range columns) {
      for_each_piece({0, weight.size(0)}, kRows, [&](Range rows) {
        lanes::multiply<T>({weight.const_data_ptr<T>() + (rows.begin * width) + columns.begin, 1, width},
                           dy.part(rows), dx.part(columns));
      });
    });
  });
  return dx.logical.contiguous();
}

// For the weight's gradient, the lanes run along the weight's rows.
template <typename T>
at::Tensor weight_gradient_of(const Transposed<T>& dy, const at::Tensor& input, const at::Tensor& weight) {
  const std::int64_t vectors = weight.size(1) / lanes::count<T>();
  const std::int64_t pitch = vectors | 1;  // An odd pitch spreads the samples' rows over the cache sets.
  const at::Tensor x = input.new_empty({input.size(0), pitch * lanes::count<T>()});
  x.narrow(1, 0, input.size(1)).copy_(input);
  at::Tensor gradient = empty_gradient_of(weight);
  const auto samples = steps(input.size(0), pitch);
  const auto outputs = steps(weight.size(0), vectors);
  auto positions = steps(vectors, 1);
  positions.resize(divide_up(vectors, lanes::kTile) * lanes::kTile,
                   positions.back());  // The last position is written again, which is harmless.
  in_parallel(weight.size(0), kRows, [&](Range share) {
    for_each_piece({0, std::ssize(positions)}, kColumns / lanes::count<T>(), [&](Range columns) {
      const auto some = std::span(positions).subspan(columns.begin, columns.size);
      for_each_piece(share, kRows / 2, [&](Range rows) {
        const lanes::Factors<T> factors{
            dy.storage.template const_data_ptr<T>() + (rows.begin * dy.storage.stride(0)),
            dy.storage.stride(0), 1};
        lanes::multiply<T>(factors, {x.data_ptr<T>(), samples, some},
                           {gradient.data_ptr<T>(), std::span(outputs).subspan(rows.begin, rows.size), some},
                           /*adds=*/false);
      });
    });
  });
  return gradient;
}

template <typename T>
class SkinnyLinear : public torch::autograd::Function<SkinnyLinear<T>> {
 public:
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& input, const at::Tensor& weight) {
    autograd->save_for_backward({input, weight});
    return output_of<T>(input, weight);
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& gradients) {
    const variable_list saved = autograd->get_saved_variables();
    const Transposed<T> dy(gradients[0]);
    return {autograd->needs_input_grad(0) ? input_gradient_of(dy, saved[1]) : at::Tensor(),
            autograd->needs_input_grad(1) ? weight_gradient_of(dy, saved[0], saved[1]) : at::Tensor()};
  }
};

}  // namespace

bool suits_skinny_linear(const at::Tensor& input, const at::Tensor& weight) {
  const std::int64_t tile =
      lanes::kTile * (input.scalar_type() == at::kDouble ? lanes::count<double>() : lanes::count<float>());
  const bool mostly_filled = 4 * input.size(0) >= 3 * divide_up(input.size(0), tile) * tile;
  return lanes::count<float>() >= lanes::kLeast && input.size(0) > 0 && input.size(0) <= kMostSamples &&
         mostly_filled && weight.numel() >= kLeastWeights &&
         weight.numel() < std::numeric_limits<std::int32_t>::max() && weight.size(1) % kInputMultiple == 0;
}

at::Tensor skinny_linear(const at::Tensor& input, const at::Tensor& weight) {
  return input.scalar_type() == at::kDouble ? SkinnyLinear<double>::apply(input, weight)
                                            : SkinnyLinear<float>::apply(input, weight);
}

}  // namespace lockstep
