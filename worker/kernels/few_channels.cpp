#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "loader/sample_order.h"
#include "worker/kernels/convolution.h"
#include "worker/kernels/lanes.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Table = std::vector<std::int32_t>;

// With this many channels or more, LibTorch's lanes, which run across channels, are full.
constexpr std::int64_t kEnoughChannels = 16;
// The working set of one vector of samples must stay in the core's caches.
constexpr std::int64_t kMaxWorkingBytes = std::int64_t{1} << 20;
constexpr int kLeastVectorBytes = 32;

struct Axis {
  std::int64_t count;
  std::int64_t step;
};

Table table_of(std::initializer_list<Axis> axes, std::int64_t first = 0) {
  Table table{static_cast<std::int32_t>(first)};
  for (const auto [count, step] : axes) {
    Table longer(table.size() * count);
    auto next = longer.begin();
    for (const std::int32_t offset : table) {
      for (std::int64_t i = 0; i < count; ++i) *next++ = static_cast<std::int32_t>(offset + (i * step));
    }
    table = std::move(longer);
  }
  return table;
}

Table in_whole_tiles(Table table) {
  table.resize(divide_up(std::ssize(table), lanes::kTile) * lanes::kTile, table.back());
  return table;
}

// Returns the offsets of one sample's elements, in the order C, H, W.
Table elements_of(const at::Tensor& tensor) {
  return table_of({{tensor.size(1), tensor.stride(1)},
                   {tensor.size(2), tensor.stride(2)},
                   {tensor.size(3), tensor.stride(3)}});
}

// A Plan holds the offsets into the packed input, [C][padded H][padded W], and into the packed output,
// [O][window][place in window].
struct Plan : torch::CustomClassHolder {
  Plan(const Convolution& c, Epilogue epilogue) {
    const std::int64_t side = epilogue.pool ? 2 : 1;
    const std::int64_t row = c.input.size(3) + (2 * c.padding[1]);
    const std::int64_t plane = row * (c.input.size(2) + (2 * c.padding[0]));
    const std::int64_t down = c.stride[0] * row;
    height = c.output_size(0) / side;
    width = c.output_size(1) / side;
    input_vectors = c.input.size(1) * plane;
    interior = table_of({{c.input.size(1), plane}, {c.input.size(2), row}, {c.input.size(3), 1}},
                        (c.padding[0] * row) + c.padding[1]);
    taps = table_of({{c.weight.size(1), plane},
                     {c.weight.size(2), c.dilation[0] * row},
                     {c.weight.size(3), c.dilation[1]}});
    tiled_taps = in_whole_tiles(taps);
    origins = in_whole_tiles(
        table_of({{height, side * down}, {width, side * c.stride[1]}, {side, down}, {side, c.stride[1]}}));
    pooling = {c.weight.size(0), height * width, side * side, std::ssize(origins), epilogue.relu};
    channels = table_of({{pooling.channels, pooling.pitch}});
    in_order = table_of({{std::max(pooling.pitch, results()), 1}});
  }

  std::int64_t results() const { return pooling.channels * pooling.windows; }
  lanes::Offsets positions() const { return std::span(in_order).first(origins.size()); }

  std::int64_t height;
  std::int64_t width;
  std::int64_t input_vectors;
  Table interior;
  Table taps;
  Table tiled_taps;
  Table origins;
  Table channels;
  Table in_order;
  lanes::Pooling pooling;
};

// Samples moves samples between a tensor and the lanes of packed vectors.
template <typename T>
class Samples {
 public:
  Samples(const at::Tensor& tensor, lanes::Offsets places)
      : data_(static_cast<T*>(tensor.data_ptr())),
        count_(tensor.size(0)),
        stride_(tensor.stride(0)),
        elements_(elements_of(tensor)),
        places_(places) {}

  // Lanes past the last sample get zeros.
  void pack(std::int64_t block, T* packed) const {
    for_each(block, packed, [](T& lane, const T& element) { lane = element; });
    for (std::int64_t lane = count_ - (block * lanes_); lane < lanes_; ++lane) {
      for (std::size_t e = 0; e < elements_.size(); ++e) packed[(places_[e] * lanes_) + lane] = 0;
    }
  }
  void unpack(std::int64_t block, T* packed) const {
    for_each(block, packed, [](const T& lane, T& element) { element = lane; });
  }

 private:
  void for_each(std::int64_t block, T* packed, const auto& move) const {
    const std::int64_t filled = std::min(lanes_, count_ - (block * lanes_));
    T* first = data_ + (block * lanes_ * stride_);
    for (std::size_t e = 0; e < elements_.size(); ++e) {
      T* vector = packed + (places_[e] * lanes_);
      T* element = first + elements_[e];
#pragma GCC unroll 8
      for (std::int64_t lane = 0; lane < filled; ++lane) move(vector[lane], element[lane * stride_]);
    }
  }

  std::int64_t lanes_ = lanes::count<T>();
  T* data_;
  std::int64_t count_;
  std::int64_t stride_;
  Table elements_;
  lanes::Offsets places_;
};

// Vectors is a zeroed buffer that is aligned for any vector type.
template <typename T>
struct Vectors {
  explicit Vectors(std::int64_t count)
      : tensor(at::empty({count, lanes::count<T>()}, c10::CppTypeToScalarType<T>::value)) {
    clear();
  }
  T* data() const { return static_cast<T*>(tensor.data_ptr()); }
  void clear() const { std::fill_n(data(), tensor.numel(), 0); }

  at::Tensor tensor;
};

// Returns the choices of pooling and ReLU.
template <typename T>
at::Tensor run_forward(const Plan& plan, const Convolution& c, const at::Tensor& output) {
  const std::int64_t lanes = lanes::count<T>();
  const std::int64_t blocks = divide_up(c.input.size(0), lanes);
  const at::Tensor weight = c.weight.contiguous();
  const at::Tensor bias = c.bias.defined() ? c.bias.contiguous() : weight.new_zeros({weight.size(0)});
  at::Tensor choices = at::empty({blocks, plan.results(), lanes}, output.options());
  const Samples<T> inputs(c.input, plan.interior);
  const Samples<T> outputs(output, plan.in_order);
  at::parallel_for(0, blocks, 1, [&](std::int64_t begin, std::int64_t end) {
    const Vectors<T> x(plan.input_vectors);
    const Vectors<T> y(plan.pooling.channels * plan.pooling.pitch);
    const Vectors<T> pooled(plan.results());
    for (std::int64_t block = begin; block < end; ++block) {
      inputs.pack(block, x.data());
      for (std::int64_t o = 0; o < plan.pooling.channels; ++o)
        std::fill_n(y.data() + (plan.channels[o] * lanes), plan.pooling.pitch * lanes,
                    bias.const_data_ptr<T>()[o]);
      lanes::multiply<T>({weight.const_data_ptr<T>(), std::ssize(plan.taps), 1},
                         {x.data(), plan.taps, plan.origins}, {y.data(), plan.channels, plan.positions()});
      lanes::pool(plan.pooling, y.data(), pooled.data(), choices.data_ptr<T>() + (block * choices.stride(0)));
      outputs.unpack(block, pooled.data());
    }
  });
  return choices;
}

// `saved` is the input, the weight and the choices. Returns the gradients of input, weight and bias.
template <typename T>
variable_list run_backward(const Plan& plan, const variable_list& saved, const at::Tensor& gradient,
                           bool of_input) {
  const at::Tensor& weight = saved[1];
  const at::Tensor& choices = saved[2];
  const std::int64_t channels = weight.size(0);
  const std::int64_t blocks = choices.size(0);
  const at::Tensor transposed = weight.reshape({channels, -1}).t().contiguous();
  const at::Tensor input_gradient = of_input ? at::empty_like(saved[0]) : at::Tensor();
  const Samples<T> inputs(saved[0], plan.interior);
  const Samples<T> gradients(gradient, plan.in_order);
  const Samples<T> input_gradients(of_input ? input_gradient : saved[0], plan.interior);

  // Each share of the blocks has private sums, so the result does not depend on the threads' timing.
  const std::int64_t shares = std::min<std::int64_t>(blocks, at::get_num_threads());
  const std::int64_t weight_vectors = channels * std::ssize(plan.tiled_taps);
  const Vectors<T> sums(shares * (weight_vectors + channels));
  at::parallel_for(0, shares, 1, [&](std::int64_t first_share, std::int64_t end_share) {
    const Vectors<T> x(plan.input_vectors);
    const Vectors<T> dy(channels * plan.pooling.pitch);
    const Vectors<T> pooled(plan.results());
    const lanes::Matrix<T> dy_matrix{dy.data(), plan.channels, plan.positions()};
    for (std::int64_t share = first_share; share < end_share; ++share) {
      T* share_sums = sums.data() + (share * (weight_vectors + channels) * lanes::count<T>());
      const Range range = share_of(blocks, shares, share);
      for (std::int64_t block = range.begin; block < range.begin + range.size; ++block) {
        gradients.pack(block, pooled.data());
        lanes::unpool(plan.pooling, pooled.data(), choices.const_data_ptr<T>() + (block * choices.stride(0)),
                      dy.data(), share_sums + (weight_vectors * lanes::count<T>()));
        if (of_input) {
          x.clear();
          lanes::multiply<T>({transposed.const_data_ptr<T>(), channels, 1}, dy_matrix,
                             {x.data(), plan.taps, plan.origins});
          input_gradients.unpack(block, x.data());
          if (plan.input_vectors > std::ssize(plan.interior)) x.clear();  // The padding must be zero again.
        }
        inputs.pack(block, x.data());
        lanes::correlate<T>(dy_matrix, {x.data(), plan.tiled_taps, plan.origins}, share_sums);
      }
    }
  });
  const at::Tensor totals = sums.tensor.view({shares, -1, lanes::count<T>()}).sum(at::IntArrayRef{0, 2});
  const at::Tensor weight_gradient =
      totals.narrow(0, 0, weight_vectors).view({channels, -1}).narrow(1, 0, std::ssize(plan.taps));
  return {input_gradient, weight_gradient.reshape(weight.sizes()),
          totals.narrow(0, weight_vectors, channels)};
}

class FewChannels : public torch::autograd::Function<FewChannels> {
 public:
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const Convolution& convolution,
                            Epilogue epilogue, at::MemoryFormat format) {
    const auto plan = c10::make_intrusive<Plan>(convolution, epilogue);
    at::Tensor output =
        at::empty({input.size(0), weight.size(0), plan->height, plan->width}, input.options(), format);
    const at::Tensor choices =
        (input.scalar_type() == at::kDouble ? run_forward<double> : run_forward<float>)(*plan, convolution,
                                                                                        output);
    autograd->save_for_backward({input, weight, choices});
    autograd->saved_data["plan"] = c10::IValue::make_capsule(plan);
    autograd->saved_data["bias"] = bias.has_value();
    return output;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& gradients) {
    const auto plan = c10::static_intrusive_pointer_cast<Plan>(autograd->saved_data["plan"].toCapsule());
    const auto run = gradients[0].scalar_type() == at::kDouble ? run_backward<double> : run_backward<float>;
    variable_list results =
        run(*plan, autograd->get_saved_variables(), gradients[0], autograd->needs_input_grad(0));
    if (!autograd->saved_data["bias"].toBool()) results.pop_back();
    results.resize(6);
    return results;
  }
};

}  // namespace

bool suits_few_channels(const Convolution& convolution) {
  const at::Tensor& input = convolution.input;
  const at::Tensor& weight = convolution.weight;
  const std::int64_t vector_bytes = lanes::count<float>() * std::int64_t{sizeof(float)};
  const std::int64_t padded = input.size(1) * (input.size(2) + (2 * convolution.padding[0])) *
                              (input.size(3) + (2 * convolution.padding[1]));
  const std::int64_t vectors =
      padded + weight.numel() + (weight.size(0) * convolution.output_size(0) * convolution.output_size(1));
  return vector_bytes >= kLeastVectorBytes && std::min(weight.size(0), weight.size(1)) < kEnoughChannels &&
         weight.size(2) * weight.size(3) > 1 && input.size(0) * input.element_size() >= vector_bytes &&
         vectors * vector_bytes <= kMaxWorkingBytes &&
         input.numel() < std::numeric_limits<std::int32_t>::max() && input.is_non_overlapping_and_dense();
}

at::Tensor convolve_few_channels(const Convolution& convolution, Epilogue epilogue, at::MemoryFormat format) {
  const auto bias = convolution.bias.defined() ? std::optional(convolution.bias) : std::nullopt;
  return FewChannels::apply(convolution.input, convolution.weight, bias, convolution, epilogue, format);
}

}  // namespace lockstep
