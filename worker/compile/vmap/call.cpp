#include "worker/compile/vmap/call.h"

#include <ATen/core/List.h>
#include <ATen/ops/stack.h>

#include "base/error.h"

namespace lockstep {
namespace {

// Stacks result number `position` of every member into one value.
c10::IValue join(const std::vector<Stack>& results, std::size_t position) {
  const auto stacked = [&](const auto& tensor_in) {
    Tensors parts;
    for (const Stack& result : results) parts.push_back(tensor_in(result[position]));
    return parts[0].defined() ? at::stack(parts) : parts[0];
  };
  const c10::IValue& first = results[0][position];
  if (first.isTensor()) return stacked([](const c10::IValue& result) { return result.toTensor(); });
  if (first.isTensorList()) {
    Tensors list(first.toTensorList().size());
    for (std::size_t i = 0; i < list.size(); ++i)
      list[i] = stacked([&](const c10::IValue& result) { return result.toTensorList().get(i); });
    return list;
  }
  for (const Stack& result : results) {
    if (result[position] != first)
      throw bad_input("the members disagree on a number, so they can't run as one; pass --fusion off");
  }
  return first;
}

}  // namespace

at::Tensor Stacked::leading() const {
  if (stacking == Stacking::kLeading) return tensor;
  if (stacking == Stacking::kChannels)
    return tensor.unflatten(1, {members, tensor.size(1) / members}).transpose(0, 1);
  Shape shape = tensor.sizes().vec();
  shape.insert(shape.begin(), members);
  return tensor.expand(shape);
}

at::Tensor Stacked::channels() const {
  return stacking == Stacking::kChannels ? tensor : leading().transpose(0, 1).flatten(1, 2);
}

Stacked VmapCall::operand(std::size_t position) const {
  const auto* value =
      position < node.arguments.size() ? std::get_if<Value>(&node.arguments[position]) : nullptr;
  if (!stack[position].isTensor()) return {{}, Stacking::kShared, members};
  return {stack[position].toTensor(), value != nullptr ? stackings[value->index] : Stacking::kShared,
          members};
}

Stack VmapCall::map_stacked(const std::function<at::Tensor(const Stacked&)>& change) const {
  Stack changed = stack;
  for (std::size_t i = 0; i < node.arguments.size(); ++i) {
    if (const Stacked single = operand(i); single.stacking != Stacking::kShared) changed[i] = change(single);
    const auto* values = std::get_if<std::vector<Value>>(&node.arguments[i]);
    if (values == nullptr) continue;
    const c10::impl::GenericList list = stack[i].toList().copy();
    for (std::size_t j = 0; j < values->size(); ++j) {
      const int index = (*values)[j].index;
      if (index >= 0 && stackings[index] != Stacking::kShared)
        list.set(j, change({list.get(j).toTensor(), stackings[index], members}));
    }
    changed[i] = list;
  }
  return changed;
}

void map_results(Stack& results, const std::function<at::Tensor(const at::Tensor&)>& change) {
  for (c10::IValue& result : results) {
    if (result.isTensor() && result.toTensor().defined()) result = change(result.toTensor());
    if (!result.isTensorList()) continue;
    Tensors tensors = result.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = change(tensor);
    result = tensors;
  }
}

Stacking call_by_member(const VmapCall& call) {
  const bool in_place = call.op.schema != nullptr && call.op.schema->is_mutable();
  // unbind() has the cheaper backward, but autograd forbids writing to its results.
  std::vector<Tensors> unbound;
  std::vector<Stack> results;
  for (std::int64_t member = 0; member < call.members; ++member) {
    std::size_t next = 0;
    call.op.call(results.emplace_back(call.map_stacked([&](const Stacked& operand) {
      if (in_place) return operand.leading()[member];
      if (member == 0) unbound.push_back(operand.leading().unbind());
      return unbound[next++][member];
    })));
  }
  if (in_place && results[0].size() == 1 && call.op.schema->returns()[0].alias_info() != nullptr) {
    const Stacked self = call.operand(0);
    call.stack = {self.tensor};
    return self.stacking;
  }
  call.stack.clear();
  for (std::size_t i = 0; i < results[0].size(); ++i) call.stack.push_back(join(results, i));
  return Stacking::kLeading;
}

}  // namespace lockstep
