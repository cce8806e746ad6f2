#include "worker/kernels/convolution_node.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/array.h"
#include "worker/kernels/gradient_buffers.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr at::MemoryFormat kChannelsLast = at::MemoryFormat::ChannelsLast;

class ConvolutionNode : public torch::autograd::Function<ConvolutionNode> {
 public:
  struct Call : torch::CustomClassHolder {
    ConvolutionMethod method{};
    Convolution geometry;  // The geometry holds no tensors, since autograd has to save those.
    Shape input_shape;
    bool has_bias = false;
  };

  // The convolution's tensors are passed twice, since autograd does not look into a struct.
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const Convolution& c,
                            ConvolutionMethod method, at::IntArrayRef output_shape) {
    const auto call = c10::make_intrusive<Call>();
    call->method = method;
    call->geometry = {.stride = c.stride, .padding = c.padding, .dilation = c.dilation};
    call->input_shape = input.sizes().vec();
    call->has_bias = bias.has_value();
    autograd->saved_data["call"] = c10::IValue::make_capsule(call);
    autograd->save_for_backward({weight.requires_grad() ? input : at::Tensor(), weight});

    const at::AutoDispatchBelowADInplaceOrView plain;
    at::Tensor output = at::empty(output_shape, input.options(), kChannelsLast);
    method.forward(c, output);
    return output;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& of_output) {
    const auto call = c10::static_intrusive_pointer_cast<Call>(autograd->saved_data["call"].toCapsule());
    const variable_list saved = autograd->get_saved_variables();
    const at::Tensor gradient = of_output[0].contiguous(kChannelsLast);
    Convolution c = call->geometry;
    c.weight = saved[1];
    c.input = saved[0].defined() ? saved[0] : gradient.new_empty({}).expand(call->input_shape);

    const bool of_bias = call->has_bias && autograd->needs_input_grad(2);
    ConvolutionGradients gradients;
    if (autograd->needs_input_grad(0))
      gradients.input = at::empty(call->input_shape, gradient.options(), kChannelsLast);
    if (autograd->needs_input_grad(1)) gradients.weight = empty_gradient_of(c.weight);
    if (of_bias && gradients.weight.defined()) gradients.bias = gradient.new_zeros({gradient.size(1)});
    const at::AutoDispatchBelowADInplaceOrView plain;
    call->method.backward(c, gradient, gradients);
    if (of_bias && !gradients.weight.defined()) gradients.bias = gradient.sum({0, 2, 3});
    return {gradients.input, gradients.weight, gradients.bias, {}, {}, {}};
  }
};

}  // namespace

at::Tensor convolve_by(ConvolutionMethod method, Convolution convolution, at::IntArrayRef output_shape) {
  Convolution& c = convolution;
  c.input = c.input.contiguous(kChannelsLast);
  c.weight = c.weight.contiguous(kChannelsLast);
  const auto bias = c.bias.defined() ? std::optional(c.bias = c.bias.contiguous()) : std::nullopt;
  return ConvolutionNode::apply(c.input, c.weight, bias, c, method, output_shape);
}

}  // namespace lockstep
