#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>

#include "worker/compile/substitutes/substitutes.h"
#include "worker/core/tensors.h"

namespace lockstep {
namespace {

// The schemas of all four kinds of RNN share these argument positions.
enum : std::uint8_t { kInput, kState, kWeights, kHasBiases, kLayers, kDropout, kTraining };

// An LSTM's state is a list of two tensors, and any other RNN's state is one tensor.
c10::IValue map_state(const c10::IValue& state, const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (state.isTensor()) return change(state.toTensor());
  return Tensors{change(state.toTensorList()[0]), change(state.toTensorList()[1])};
}

// Dropout runs between single-layer calls, because cuDNN's dropout uses a buffer that is freed whenever the
// generator is seeded, while a CUDA graph would go on writing to it.
void call_by_layer(const Operator& rnn, Stack& stack) {
  const std::int64_t layers = stack[kLayers].toInt();
  const double dropout = stack[kDropout].toDouble();
  if (layers == 1 || dropout == 0 || !stack[kTraining].toBool()) {
    stack[kDropout] = 0.0;
    return rnn.call(stack);
  }
  const Tensors weights = stack[kWeights].toTensorVector();
  const std::size_t per_layer = weights.size() / layers;
  at::Tensor x = stack[kInput].toTensor();
  std::vector<Tensors> last_states(rnn.schema->returns().size() - 1);
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    Stack call = stack;
    call[kInput] = layer == 0 ? x : at::dropout(x, dropout, /*train=*/true);
    call[kState] = map_state(stack[kState], [&](const at::Tensor& all) { return all.chunk(layers)[layer]; });
    call[kWeights] = at::TensorList(weights).slice(layer * per_layer, per_layer);
    call[kLayers] = 1;
    call[kDropout] = 0.0;
    rnn.call(call);
    x = call[0].toTensor();
    for (std::size_t i = 0; i < last_states.size(); ++i) last_states[i].push_back(call[i + 1].toTensor());
  }
  stack = {x};
  for (const Tensors& states : last_states) stack.emplace_back(at::cat(states));
}

// Autocast runs cuDNN's RNNs in float16 whatever its dtype is, but only float16 training has a loss scale to
// protect their gradients. oneDNN's RNNs have no half-precision form on most processors.
void call_in_safe_precision(const Operator& rnn, Stack& stack) {
  const bool scaled = at::autocast::is_autocast_enabled(at::kCUDA) &&
                      at::autocast::get_autocast_dtype(at::kCUDA) == at::kHalf;
  if (scaled) return call_by_layer(rnn, stack);
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
  const at::ScalarType type = stack[kWeights].toTensorList().get(0).scalar_type();
  const auto upcast_tensor = [type](const at::Tensor& tensor) { return tensor.to(type); };
  stack[kInput] = upcast_tensor(stack[kInput].toTensor());
  stack[kState] = map_state(stack[kState], upcast_tensor);
  call_by_layer(rnn, stack);
}

}  // namespace

BoundOperators layered_rnns() {
  BoundOperators operators;
  for (const char* name :
       {"aten::lstm.input", "aten::gru.input", "aten::rnn_tanh.input", "aten::rnn_relu.input"}) {
    Operator& op = operators[name] = operator_of({name});
    op.call = [rnn = op](Stack& stack) { call_in_safe_precision(rnn, stack); };
  }
  return operators;
}

}  // namespace lockstep
