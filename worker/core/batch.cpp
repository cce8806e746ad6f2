#include "worker/core/batch.h"

#include <algorithm>
#include <array>

#include "base/names.h"

namespace lockstep {

at::ScalarType scalar_type(Field::Type type) {
  return std::array{at::kByte, at::kLong, at::kFloat, at::kDouble}[static_cast<int>(type)];
}

FieldNames::FieldNames(const std::vector<Field>& fields) : names_(fields.size()) {
  std::ranges::transform(fields, names_.begin(), &Field::name);
}

const at::Tensor& FieldNames::find(const Tensors& fields, std::string_view name) const {
  const auto found = std::ranges::find(names_, name);
  if (found == names_.end()) throw failure("{}", unknown_name("field", name, names_));
  return fields.at(found - names_.begin());
}

Batch Batch::rows(std::int64_t first, std::int64_t count) const {
  return {
      rows_of(*this, first, count), names, {sample_ids.begin() + first, sample_ids.begin() + first + count}};
}

}  // namespace lockstep
