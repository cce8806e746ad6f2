#include "worker/core/batch.h"

#include <algorithm>
#include <array>

#include "base/names.h"

namespace lockstep {

at::ScalarType scalar_type(Field::Type type) {
  return std::array{at::kByte, at::kLong, at::kFloat, at::kDouble}[static_cast<int>(type)];
}

std::vector<std::string> names_of(const std::vector<Field>& fields) {
  std::vector<std::string> names(fields.size());
  std::ranges::transform(fields, names.begin(), &Field::name);
  return names;
}

const at::Tensor& Batch::field(std::string_view name) const {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw failure("{}", unknown_name("field", name, names));
  return tensors.at(found - names.begin());
}

Batch Batch::rows(std::int64_t first, std::int64_t count) const {
  return {rows_of(tensors, first, count),
          names,
          {sample_ids.begin() + first, sample_ids.begin() + first + count}};
}

}  // namespace lockstep
