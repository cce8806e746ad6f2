#include "worker/data/pictures.h"

#include <ATen/ops/empty.h>

#include "worker/core/batch.h"

namespace lockstep {

Tensors read_sample(const Dataset& dataset, std::int64_t id, at::Device device) {
  Tensors fields;
  std::vector<std::byte*> places;
  for (Field field : dataset.fields()) {
    field.shape.insert(field.shape.begin(), 1);
    places.push_back(static_cast<std::byte*>(
        fields.emplace_back(at::empty(field.shape, scalar_type(field.type))).data_ptr()));
  }
  dataset.read({id, 0}, places);
  for (at::Tensor& field : fields) field = field.to(device);
  return fields;
}

Bounds range_of(const at::Tensor& values) {
  const at::Tensor finite = values.to(at::kCPU, at::kDouble).nan_to_num();
  return {finite.min().item<double>(), finite.max().item<double>()};
}

Picture picture_of(const at::Tensor& image, Planes planes, Bounds range) {
  at::Tensor values = image.to(at::kCPU, at::kDouble).nan_to_num();
  if (!planes.channels_last) values = values.dim() == 2 ? values.unsqueeze(2) : values.movedim(0, 2);
  values = values.narrow(2, 0, values.size(2) >= 3 ? 3 : 1);
  const auto [low, high] = range;
  const at::Tensor pixels = values.sub(low)
                                .mul(high > low ? 255 / (high - low) : 0)
                                .round()
                                .clamp(0, 255)
                                .to(at::kByte)
                                .contiguous();
  const std::string_view bytes = bytes_of(pixels);
  return {
      {static_cast<int>(pixels.size(0)), static_cast<int>(pixels.size(1)), static_cast<int>(pixels.size(2))},
      {bytes.begin(), bytes.end()}};
}

}  // namespace lockstep
