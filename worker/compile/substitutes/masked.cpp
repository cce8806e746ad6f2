#include <ATen/ExpandUtils.h>
#include <ATen/core/List.h>
#include <ATen/ops/where.h>

#include "worker/compile/substitutes/substitutes.h"

namespace lockstep {
namespace {

at::Tensor assign(const at::Tensor& self, const at::Tensor& mask, const at::Tensor& value, bool in_place) {
  const at::Tensor result = at::where(mask, value.to(self.scalar_type()), self);
  return in_place ? self.copy_(result) : result;
}

// Returns the mask of self[:, mask] = value, aligned with self. The result is undefined for any other index,
// and for a value that has a row for each selected element.
at::Tensor broadcast_mask(const at::Tensor& self, const c10::List<std::optional<at::Tensor>>& indices,
                          const at::Tensor& value) {
  at::Tensor mask;
  std::int64_t first = 0;
  for (const std::optional<at::Tensor> index : indices) {
    const bool given = index && index->defined();
    if (given && mask.defined()) return {};
    if (given) mask = *index;
    if (!mask.defined()) ++first;
  }
  if (!mask.defined() || mask.scalar_type() != at::kBool) return {};
  const std::int64_t trailing = self.dim() - first - mask.dim();
  if (trailing < 0 || self.sizes().slice(first, mask.dim()) != mask.sizes()) return {};
  if (!at::is_expandable_to(value.sizes(), self.sizes().slice(self.dim() - trailing))) return {};
  for (std::int64_t i = 0; i < trailing; ++i) mask = mask.unsqueeze(-1);
  return mask;
}

Operator index_put(const std::string& name) {
  Operator op = operator_of({name});
  op.call = [original = op.call, in_place = op.schema->is_mutable()](Stack& stack) {
    const at::Tensor self = stack[0].toTensor();
    const at::Tensor& given = stack[2].toTensor();
    const at::Tensor value = given.numel() == 1 ? given.reshape({}) : given;
    const at::Tensor mask = broadcast_mask(self, stack[1].toOptionalTensorList(), value);
    if (const bool accumulates = stack[3].toBool(); accumulates || !mask.defined()) return original(stack);
    stack = {assign(self, mask, value, in_place)};
  };
  return op;
}

Operator masked_fill(const std::string& name) {
  Operator op = operator_of({name});
  op.call = [in_place = op.schema->is_mutable()](Stack& stack) {
    stack = {assign(stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(), in_place)};
  };
  return op;
}

}  // namespace

BoundOperators masked_assignments() {
  BoundOperators operators;
  for (const char* name : {"aten::index_put", "aten::index_put_"}) operators[name] = index_put(name);
  for (const char* name : {"aten::masked_fill.Tensor", "aten::masked_fill_.Tensor"})
    operators[name] = masked_fill(name);
  return operators;
}

}  // namespace lockstep
