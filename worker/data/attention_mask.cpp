#include "worker/data/attention_mask.h"

#include <algorithm>

namespace lockstep {
namespace {

std::size_t place_of_mask(const Batch& batch) {
  return std::ranges::find(batch.names, kAttentionMaskField) - batch.names.begin();
}

}  // namespace

bool has_only_right_padding(const Batch& host) {
  if (place_of_mask(host) + 1 >= host.tensors.size()) return false;
  const at::Tensor& mask = host[place_of_mask(host)];
  const at::Tensor& labels = host.tensors.back();
  if (mask.dim() != 2 || mask.sizes() != labels.sizes() || mask.scalar_type() != at::kLong ||
      labels.scalar_type() != at::kLong)
    return false;
  const std::int64_t length = mask.size(1);
  for (std::int64_t row = 0; row < mask.size(0); ++row) {
    const std::span flags(mask.const_data_ptr<std::int64_t>() + (row * length), length);
    const std::span targets(labels.const_data_ptr<std::int64_t>() + (row * length), length);
    const std::int64_t tokens = std::ranges::count(flags, 1);
    if (std::ranges::count(flags.subspan(tokens), 0) != length - tokens ||
        std::ranges::count(targets.subspan(tokens), kNoTarget) != length - tokens)
      return false;
  }
  return true;
}

void drop_attention_mask(Batch& batch, const at::Tensor& one) {
  at::Tensor& mask = batch.tensors.at(place_of_mask(batch));
  // Unlike expand(), as_strided() gives a stride of 0 to a dimension of one element too.
  mask = one.as_strided(mask.sizes(), Shape(mask.dim(), 0));
}

}  // namespace lockstep
