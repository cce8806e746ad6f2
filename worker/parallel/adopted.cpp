#include "worker/parallel/adopted.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>
#include <fmt/ranges.h>

#include "base/error.h"

namespace lockstep {
namespace {

at::Tensor values_of(const at::Tensor& parameter) { return dense_and_real(parameter.variable_data()); }

// torch.save writes a tensor's whole storage, and safetensors refuses tensors that share one.
at::Tensor with_own_storage(const at::Tensor& view) {
  return at::from_blob(view.data_ptr(), view.sizes(), view.strides(), [view](void*) {}, view.options());
}

}  // namespace

at::Tensor dense_and_real(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.layout() == at::kStrided ? tensor : tensor.to_dense();
  return dense.is_complex() ? at::view_as_real(dense.resolve_conj()) : dense;
}

Shape AdoptedParameters::strides_of(const at::Tensor& parameter) {
  const at::Tensor values = values_of(parameter);
  return values.is_non_overlapping_and_dense() ? values.strides().vec()
                                               : row_major_strides(values.sizes().vec());
}

void AdoptedParameters::add(const std::string& name, const at::Tensor& parameter, const at::Tensor& place) {
  place.copy_(values_of(parameter));
  take(entries_.emplace_back(name, parameter, place, values_of(parameter).dtype() != place.dtype()));
}

void AdoptedParameters::pull() {
  for (const Entry& entry : entries_) {
    if (entry.is_copy || entry.parameter.const_data_ptr() != entry.place.const_data_ptr()) take(entry);
  }
}

void AdoptedParameters::take(const Entry& entry) {
  const auto& [name, parameter, place, is_copy] = entry;
  const at::Tensor values = values_of(parameter);
  if (values.sizes() != place.sizes() || values.device() != place.device() ||
      is_copy == (values.dtype() == place.dtype())) {
    throw bad_input("the parameter '{}' has changed its shape, type or device in training; it was {}", name,
                    place.sizes());
  }
  if (is_copy) {  // A value that is still the master's rounding keeps the master's precision.
    place.copy_(at::where(values.eq(place.to(values.dtype())), place, values.to(place.dtype())));
  } else if (place.numel() > 0) {
    place.copy_(values);
    const at::Tensor moved = with_own_storage(place);
    parameter.set_data(parameter.is_complex() ? at::view_as_complex(moved) : moved);
  }
}

void AdoptedParameters::push() {
  for (const Entry& entry : entries_) {
    if (entry.is_copy) values_of(entry.parameter).copy_(entry.place);
  }
}

}  // namespace lockstep
