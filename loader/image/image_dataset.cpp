#include "loader/image/image_dataset.h"

#include <array>
#include <cstring>

#include "base/random.h"

namespace lockstep {

Jitter Augmentation::draw(SampleKey key) const {
  Random random(Purpose::kAugmentation, {seed, key.epoch, key.id});
  const auto offset = [&] { return static_cast<int>(random.below((2 * padding) + 1)) - padding; };
  return {.dy = offset(), .dx = offset(), .mirror = flip && random.below(2) == 1};
}

ImageDataset::ImageDataset(std::shared_ptr<const ImageSource> source, ImageShape shape,
                           Augmentation augmentation, Delivery delivery)
    : source_(std::move(source)), shape_(shape), augmentation_(augmentation), delivery_(delivery) {}

std::vector<Field> ImageDataset::fields() const {
  const Field label{Field::Type::kInt64, {}};
  if (delivery_ == Delivery::kPlans) return {{Field::Type::kInt64, {4}}, label};
  return {{Field::Type::kUint8, {shape_.height, shape_.width, shape_.channels}}, label};
}

void ImageDataset::read(SampleKey key, std::span<std::byte* const> places) const {
  const Jitter jitter = augmentation_.draw(key);
  if (delivery_ == Delivery::kPlans) {
    const std::array<std::int64_t, 4> plan{key.id % source_->distinct_images(), jitter.dy, jitter.dx,
                                           jitter.mirror ? 1 : 0};
    std::memcpy(places[0], plan.data(), sizeof plan);
  } else {
    read_image(key.id, jitter, reinterpret_cast<std::uint8_t*>(places[0]));
  }
  const std::int64_t label = source_->label(key.id);
  std::memcpy(places[1], &label, sizeof label);
}

void ImageDataset::read_image(std::int64_t id, Jitter jitter, std::uint8_t* out) const {
  thread_local Pixels decoded;
  thread_local Pixels converted;
  thread_local Pixels fitted;
  const ImageView image = convert_channels(source_->image(id, decoded), shape_.channels, converted);
  apply_jitter(fit_square(image, shape_.height, fitted), jitter, out);
}

}  // namespace lockstep
