#include "loader/image/image_dataset.h"

#include <array>
#include <cstring>

#include "loader/image/resize.h"

namespace lockstep {
namespace {

Jitter draw_jitter(const Augmentation& augmentation, Random& random) {
  const auto offset = [&] {
    return static_cast<int>(random.below((2 * augmentation.padding) + 1)) - augmentation.padding;
  };
  return {.dy = offset(), .dx = offset(), .mirror = augmentation.flip && random.below(2) == 1};
}

bool needs_no_resize(const Patch& patch, int side) {
  const auto whole = [&](Interval axis, int extent) {
    return extent == side && axis.begin == 0 && axis.length == side;
  };
  return whole(patch.window.rows, patch.image.shape.height) &&
         whole(patch.window.columns, patch.image.shape.width);
}

}  // namespace

ImageDataset::ImageDataset(std::shared_ptr<const ImageSource> source, Column targets, Options options)
    : source_(std::move(source)), targets_(std::move(targets)), options_(options) {}

std::vector<Field> ImageDataset::fields() const {
  const auto [height, width, channels] = options_.shape;
  Field target = targets_.field();
  target.name = kTargetField;
  if (options_.delivery == Delivery::kPlans) return {{Field::Type::kInt64, {4}, "image_plan"}, target};
  Shape shape{height, width, channels};
  if (options_.frames > 0) shape.insert(shape.begin(), options_.frames);
  return {{Field::Type::kUint8, shape, "image"}, target};
}

std::string ImageDataset::fingerprint() const {
  Checksum checksum;
  source_->add_to(checksum);
  targets_.add_to(checksum);
  return checksum.hex();
}

bool ImageDataset::decodes() const {
  return options_.delivery == Delivery::kPixels && (source_->decodes() || options_.augmentation.random_crop);
}

void ImageDataset::read(SampleKey key, std::span<std::byte* const> places) const {
  const Augmentation& augmentation = options_.augmentation;
  Random random(Purpose::kAugmentation, {augmentation.seed, key.epoch, key.id});
  const Jitter jitter = draw_jitter(augmentation, random);
  const std::int64_t frames = std::max<std::int64_t>(options_.frames, 1);
  const std::int64_t image = key.id * frames % source_->size();
  if (options_.delivery == Delivery::kPlans) {
    const std::array<std::int64_t, 4> plan{image, jitter.dy, jitter.dx, jitter.mirror ? 1 : 0};
    std::memcpy(places[0], plan.data(), sizeof plan);
  } else {
    Framing framing = centred();
    if (const auto& crop = augmentation.random_crop) {
      framing.choose = [&](ImageShape shape) {
        Random same_for_each_frame = random;
        return random_crop(shape, crop->area, crop->ratio, same_for_each_frame);
      };
    }
    for (std::int64_t frame = 0; frame < frames; ++frame) {
      render((image + frame) % source_->size(), framing, jitter,
             reinterpret_cast<std::uint8_t*>(places[0]) + (frame * options_.shape.bytes()));
    }
  }
  targets_.read(key.id, places[1]);
}

void ImageDataset::read_plain(std::int64_t image, std::uint8_t* out) const {
  render(image, centred(), {}, out);
}

Framing ImageDataset::centred() const {
  return {[this](ImageShape shape) { return centre_crop(shape, options_.resize_to, options_.shape.height); },
          options_.shape.height};
}

void ImageDataset::render(std::int64_t image, const Framing& framing, Jitter jitter,
                          std::uint8_t* out) const {
  thread_local Pixels decoded;
  thread_local Pixels converted;
  thread_local Pixels resized;
  const ImageShape shape = options_.shape;
  Patch patch = source_->read(image, framing, decoded);
  patch.image = convert_channels(patch.image, shape.channels, converted);
  if (needs_no_resize(patch, shape.height)) {
    apply_jitter(patch.image, jitter, out);
  } else if (jitter.dy == 0 && jitter.dx == 0) {
    resize(patch, shape.height, shape.width, jitter.mirror, out);
  } else {
    resized.resize(shape.bytes());
    resize(patch, shape.height, shape.width, false, resized.data());
    apply_jitter({shape, resized.data()}, jitter, out);
  }
}

}  // namespace lockstep
