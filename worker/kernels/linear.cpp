#include "worker/kernels/linear.h"

#include <torch/csrc/autograd/custom_function.h>

#include "worker/kernels/gradient_buffers.h"
#include "worker/kernels/products.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor as_rows(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }

class Linears : public torch::autograd::Function<Linears> {
 public:
  // `parameters` are each layer's weight, and its bias if it `has_bias`.
  static variable_list forward(AutogradContext* autograd, const at::Tensor& input, at::TensorList parameters,
                               const Shape& has_bias) {
    const at::Tensor rows = as_rows(input);
    variable_list outputs;
    variable_list saved{{}};
    for (const at::Tensor* next = parameters.begin(); const std::int64_t biases : has_bias) {
      const at::Tensor& weight = *next++;
      // Only the input's gradient reads the weight, so without it the weight may change, as in LibTorch.
      saved.push_back(input.requires_grad() ? weight : weight.variable_data());
      if (weight.requires_grad()) saved[0] = input;
      Shape shape = input.sizes().vec();
      shape.back() = weight.size(0);
      multiply_into(as_rows(outputs.emplace_back(input.new_empty(shape))), rows, weight.t(),
                    {.bias = biases > 0 ? *next++ : at::Tensor()});
    }
    autograd->save_for_backward(saved);
    autograd->saved_data["has_bias"] = has_bias;
    autograd->saved_data["shape"] = input.sizes();
    autograd->set_materialize_grads(false);  // A layer whose output is unused gets no gradient.
    return outputs;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& of_outputs) {
    const variable_list saved = autograd->get_saved_variables();
    const Shape has_bias = autograd->saved_data["has_bias"].toIntVector();
    variable_list gradients(1);
    for (std::size_t layer = 0; layer < has_bias.size(); ++layer) {
      const std::size_t first = gradients.size();
      gradients.resize(first + 1 + has_bias[layer]);
      if (!of_outputs[layer].defined()) continue;
      const at::Tensor gradient = as_rows(of_outputs[layer]);
      const at::Tensor& weight = saved[1 + layer];
      if (autograd->needs_input_grad(0)) {
        const bool begun = gradients[0].defined();
        if (!begun) gradients[0] = gradient.new_empty(autograd->saved_data["shape"].toIntVector());
        multiply_into(as_rows(gradients[0]), gradient, weight, {.accumulates = begun});
      }
      const bool of_bias = has_bias[layer] > 0 && autograd->needs_input_grad(first + 1);
      if (autograd->needs_input_grad(first)) {
        if (of_bias) gradients[first + 1] = gradient.new_zeros({weight.size(0)});
        multiply_into(gradients[first] = empty_gradient_of(weight), gradient.t(), as_rows(saved[0]),
                      {.left_sums = of_bias ? gradients[first + 1] : at::Tensor()});
      } else if (of_bias) {
        gradients[first + 1] = gradient.sum(0);
      }
    }
    gradients.emplace_back();
    return gradients;
  }
};

}  // namespace

bool suits_linear(const at::Tensor& input, const LinearLayer& layer) {
  const auto& [weight, bias] = layer;
  return suits_native_kernels({input, weight, bias}) && input.dim() >= 1 && weight.dim() == 2 &&
         input.size(-1) == weight.size(1) && weight.is_non_overlapping_and_dense() &&
         (!bias.defined() || bias.sizes() == weight.sizes().slice(0, 1));
}

Tensors linears(const at::Tensor& input, const std::vector<LinearLayer>& layers) {
  Tensors parameters;
  Shape has_bias;
  for (const auto& [weight, bias] : layers) {
    parameters.push_back(weight);
    if (bias.defined()) parameters.push_back(bias);
    has_bias.push_back(bias.defined() ? 1 : 0);
  }
  // contiguous() runs outside the node, so that the node saves its actual input and not a copy or a view.
  return Linears::apply(input.contiguous(), at::TensorList(parameters), has_bias);
}

}  // namespace lockstep
