#pragma once

#include "loader/dataset.h"
#include "worker/core/tensors.h"

namespace lockstep {

at::ScalarType scalar_type(Field::Type type);

std::vector<std::string> names_of(const std::vector<Field>& fields);

// A batch holds samples of a data set, stacked into one tensor for each of its fields.
struct Batch {
  Tensors tensors;  // in the data set's field order
  std::vector<std::string> names;
  // Each row has its number in the data set. The numbers stay on the host, so a step that reads them can't be
  // replayed as a CUDA graph.
  std::vector<std::int64_t> sample_ids;

  const at::Tensor& operator[](std::size_t field) const { return tensors[field]; }
  // Throws if the data set has no field of that name.
  const at::Tensor& field(std::string_view name) const;
  Batch rows(std::int64_t first, std::int64_t count) const;
};

}  // namespace lockstep
