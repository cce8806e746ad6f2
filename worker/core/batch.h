#pragma once

#include "loader/dataset.h"
#include "worker/core/tensors.h"

namespace lockstep {

at::ScalarType scalar_type(Field::Type type);

// The names of a data set's fields, in its order.
class FieldNames {
 public:
  FieldNames() = default;
  explicit FieldNames(const std::vector<Field>& fields);

  const std::vector<std::string>& list() const { return names_; }
  // The tensor of that name among a batch's `fields`. Throws if the data set has none.
  const at::Tensor& find(const Tensors& fields, std::string_view name) const;

 private:
  std::vector<std::string> names_;
};

// Samples on a device. As a vector it is their fields, in the data set's order.
struct Batch : Tensors {
  Batch(Tensors fields = {}, FieldNames field_names = {}, std::vector<std::int64_t> ids = {})
      : Tensors(std::move(fields)), names(std::move(field_names)), sample_ids(std::move(ids)) {}

  FieldNames names;
  // Each row's number in its data set. They stay on the host, so a step that reads them can't be replayed.
  std::vector<std::int64_t> sample_ids;

  const at::Tensor& field(std::string_view name) const { return names.find(*this, name); }
  Batch rows(std::int64_t first, std::int64_t count) const;
};

}  // namespace lockstep
