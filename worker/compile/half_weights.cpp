#include "worker/compile/half_weights.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>
#include <array>

#include "base/names.h"

namespace lockstep {
namespace {

// Autocast casts the arguments of these operators to half precision.
bool is_product(const Node& node) {
  constexpr std::array kProducts{"*::linear", "*::conv[123]d", "aten::addmm", "aten::matmul",
                                 "lockstep::linear_cross_entropy*"};
  return std::ranges::any_of(kProducts, [&](const char* pattern) { return matches(node.op, pattern); });
}

}  // namespace

Graph with_upcasts(Graph graph, const std::set<std::string>& half) {
  std::set<int> weights;
  for (const auto& [name, value] : graph.tensors) {
    if (half.contains(name)) weights.insert(value.index);
  }
  for (Node& node : std::exchange(graph.nodes, {})) {
    const auto add = [&](std::string op, std::vector<Argument> arguments, Value result) {
      graph.nodes.push_back({std::move(op),
                             std::move(arguments),
                             {result},
                             node.module,
                             node.without_gradient,
                             node.without_autocast});
      return result;
    };
    const auto upcast_tensor = [&](Value& value) {
      if (weights.contains(value.index)) value = add(kUpcast, {value, is_product(node)}, graph.new_value());
    };
    // An embedding reads few rows of its table, so only those rows are upcast.
    if (node.op == "aten::embedding" && weights.contains(node.inputs().at(0).index)) {
      const Value rows = add(node.op, node.arguments, graph.new_value());
      add("aten::to.dtype", {rows, Deferred::kWeightType}, node.outputs.at(0));
      continue;
    }
    for_each_tensor_argument(node, upcast_tensor);
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

BoundOperators Upcaster::operators(const std::shared_ptr<Upcaster>& upcaster) {
  static const c10::FunctionSchema kSchema =
      torch::jit::parseSchema("lockstep::upcast(Tensor weight, bool is_factor) -> Tensor");
  const auto call = [upcaster](Stack& stack) {
    stack = {upcaster->upcast_tensor(stack[0].toTensor(), stack[1].toBool())};
  };
  return {{kUpcast, {call, &kSchema}}};
}

at::Tensor Upcaster::upcast_tensor(const at::Tensor& half, bool is_factor) {
  const at::DeviceType device = half.device().type();
  if (is_factor && at::autocast::is_autocast_enabled(device) &&
      at::autocast::get_autocast_dtype(device) == half.scalar_type())
    return half;
  at::Tensor wide = half.to(type_);
  const std::scoped_lock lock(mutex_);
  std::erase_if(sources_, [](const auto& entry) { return entry.second.upcast.expired(); });
  sources_.emplace(wide.storage().unsafeGetStorageImpl(), Source{wide.storage().getWeakStorageImpl(), half});
  return wide;
}

SavedTensorsHooks::Unpack Upcaster::pack(const at::Tensor& tensor) const {
  std::unique_lock lock(mutex_);
  const auto source = sources_.find(tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr);
  if (source == sources_.end()) {
    lock.unlock();
    return [kept = KeptTensor(tensor)] { return kept.get(); };
  }
  return [half = source->second.half, type = type_, sizes = tensor.sizes().vec(),
          strides = tensor.strides().vec(),
          offset = tensor.storage_offset()] { return half.to(type).as_strided(sizes, strides, offset); };
}

}  // namespace lockstep
