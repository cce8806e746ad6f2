#include "worker/compile/inductor/request.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>

namespace lockstep::inductor {
namespace {

using nlohmann::json;

struct Encoder {
  at::ScalarType weight_type;

  json operator()(const auto& literal) const { return literal; }
  json operator()(std::monostate /*none*/) const { return nullptr; }
  json operator()(Value value) const { return value.index < 0 ? json() : json{{"value", value.index}}; }
  // A double is encoded as text, since JSON has no infinity.
  json operator()(double number) const { return {{"real", fmt::format("{}", number)}}; }
  json operator()(Complex number) const {
    return {{"real", fmt::format("{}", number.real)}, {"imaginary", fmt::format("{}", number.imaginary)}};
  }
  json operator()(Deferred deferred) const {
    if (deferred == Deferred::kWeightType) return static_cast<int>(weight_type);
    if (deferred == Deferred::kAutocastType) return {{"autocast_or", static_cast<int>(weight_type)}};
    return {{"deferred", deferred == Deferred::kDevice ? "device" : "default"}};
  }
  template <typename... Kinds>
  json operator()(const std::variant<Kinds...>& any) const {
    return std::visit(*this, any);
  }
  template <typename T>
  json operator()(const std::vector<T>& list) const {
    json items = json::array();
    for (const T& item : list) items.push_back((*this)(item));
    return items;
  }
};

std::vector<int> indices_of(const std::vector<Value>& values) {
  std::vector<int> indices(values.size());
  std::ranges::transform(values, indices.begin(), &Value::index);
  return indices;
}

json constant_form(const c10::IValue& value) {
  if (value.isNone()) return nullptr;
  return value.isBool()  ? json(value.toBool())
         : value.isInt() ? json(value.toInt())
                         : Encoder()(value.toDouble());
}

}  // namespace

json to_json(const Graph& block, at::ScalarType weight_type) {
  json nodes = json::array();
  for (const Node& node : block.nodes) {
    nodes.push_back({{"op", node.op},
                     {"arguments", Encoder{weight_type}(node.arguments)},
                     {"outputs", indices_of(node.outputs)},
                     {"without_gradient", node.without_gradient},
                     {"without_autocast", node.without_autocast}});
  }
  return {{"inputs", indices_of(block.inputs)}, {"nodes", nodes}, {"outputs", indices_of(block.outputs)}};
}

CallForm::CallForm(const Stack& stack, const std::vector<Variation>& variations, at::Device device) {
  for (std::size_t i = 0; i < stack.size(); ++i) {
    // PyTorch's symbolic sizes are at least 2, since 0 and 1 broadcast and stride differently.
    const auto& [varies, exported] = variations[i];
    const bool is_size = varies && stack[i].isInt() && stack[i].toInt() >= 2;
    if (!is_size && !stack[i].isTensor()) {
      arguments.push_back({{"constant", constant_form(stack[i])}});
      continue;
    }
    const at::Tensor& tensor =
        tensors.emplace_back(is_size ? at::empty({stack[i].toInt(), 0}, device) : stack[i].toTensor());
    positions.push_back(i);
    Shape shape = tensor.sizes().vec();
    for (std::size_t d = 0; varies && d < shape.size(); ++d) {
      if (shape[d] >= 2 && (exported.size() != shape.size() || exported[d] < 0))
        sizes.push_back(std::exchange(shape[d], -1));
    }
    arguments.push_back({{"type", static_cast<int>(tensor.scalar_type())},
                         {"sizes", shape},
                         {"order", dimension_order(tensor)},
                         {"requires_grad", tensor.requires_grad() && c10::GradMode::is_enabled()},
                         {"is_size", is_size}});
  }
}

Shape dimension_order(const at::Tensor& tensor) {
  Shape order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  if (std::ranges::count(tensor.strides(), 0) > 0) return order;  // The tensor is expanded.
  // Among dimensions with equal strides, those of size 1 are innermost.
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::int64_t d) { return std::pair(tensor.stride(d), tensor.size(d) > 1); });
  return order;
}

at::Tensor in_order(const at::Tensor& tensor, const Shape& order) {
  Shape strides(order.size());
  bool lies_so = true;
  for (std::int64_t stride = 1; const std::int64_t d : std::views::reverse(order)) {
    strides[d] = std::exchange(stride, stride * std::max<std::int64_t>(tensor.size(d), 1));
    lies_so = lies_so && (tensor.size(d) < 2 || tensor.stride(d) == strides[d]);
  }
  if (!lies_so) return tensor.new_empty_strided(tensor.sizes(), strides).copy_(tensor);
  return tensor.strides() == at::IntArrayRef(strides) ? tensor : tensor.as_strided(tensor.sizes(), strides);
}

}  // namespace lockstep::inductor
