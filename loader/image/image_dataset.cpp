#include "loader/image/image_dataset.h"

#include <array>
#include <cstring>

#include "loader/image/resize.h"

namespace lockstep {
namespace {

bool needs_no_resize(const Patch& patch, int side) {
  const auto whole = [&](Interval axis, int extent) {
    return extent == side && axis.begin == 0 && axis.length == side;
  };
  return whole(patch.window.rows, patch.image.shape.height) &&
         whole(patch.window.columns, patch.image.shape.width);
}

}  // namespace

std::pair<Jitter, std::function<Window(ImageShape)>> Augmentation::draw(SampleKey key) const {
  Random random(Purpose::kAugmentation, {seed, key.epoch, key.id});
  const auto offset = [&] { return static_cast<int>(random.below((2 * padding) + 1)) - padding; };
  const Jitter jitter{
      .dy = offset(), .dx = offset(), .mirror = flip && random.below(2) == 1, .repeats_edge = repeats_edge};
  if (!random_crop) return {jitter, nullptr};
  return {jitter, [random, crop = *random_crop](ImageShape shape) {
            Random same_for_each_frame = random;
            return lockstep::random_crop(shape, crop.area, crop.ratio, same_for_each_frame);
          }};
}

ImageDataset::ImageDataset(std::shared_ptr<const ImageSource> source, Column targets, Options options)
    : source_(std::move(source)), targets_(std::move(targets)), options_(std::move(options)) {}

std::vector<Field> ImageDataset::fields() const {
  const auto [height, width, channels] = options_.shape;
  Field target = options_.moving_targets ? options_.moving_targets->field() : targets_.field();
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

void ImageDataset::add_contents(Checksum& checksum) const {
  source_->add_contents(checksum);
  targets_.add_contents(checksum);
}

bool ImageDataset::decodes() const {
  return options_.delivery == Delivery::kPixels && (source_->decodes() || options_.augmentation.random_crop ||
                                                    options_.augmentation.photometric.changes_pixels());
}

void ImageDataset::read(SampleKey key, std::span<std::byte* const> places) const {
  const auto [jitter, random_window] = options_.augmentation.draw(key);
  Framing framing = centred();
  if (random_window) framing.choose = random_window;
  const std::int64_t frames = std::max<std::int64_t>(options_.frames, 1);
  const std::int64_t image = key.id * frames % source_->size();
  if (options_.delivery == Delivery::kPlans) {
    const std::array<std::int64_t, 4> plan{image, jitter.dy, jitter.dx, jitter.mirror ? 1 : 0};
    std::memcpy(places[0], plan.data(), sizeof plan);
  } else {
    for (std::int64_t frame = 0; frame < frames; ++frame) {
      std::uint8_t* out = reinterpret_cast<std::uint8_t*>(places[0]) + (frame * options_.shape.bytes());
      render((image + frame) % source_->size(), framing, jitter, out);
      options_.augmentation.photometric.apply(
          {options_.shape, out},
          Random(Purpose::kPhotometric, {options_.augmentation.seed, key.epoch, key.id}));
    }
  }
  if (!options_.moving_targets) return targets_.read(key.id, places[1]);
  options_.moving_targets->read(
      key.id, {options_.stored, framing.choose(options_.stored), options_.shape, jitter}, places[1]);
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

AugmentedArrays::AugmentedArrays(const std::vector<Column>& columns, Planes images,
                                 std::optional<Planes> targets, Augmentation augmentation)
    : ColumnDataset(columns), shape_(images.shape), augmentation_(augmentation) {
  augmentation_.repeats_edge = targets.has_value();
  moving_.emplace_back(columns.front(), images, shape_.height, shape_.width);
  if (targets) moving_.emplace_back(columns.back(), *targets, targets->shape.height, targets->shape.width);
  others_.assign(columns.begin() + std::ssize(moving_), columns.end());
}

void AugmentedArrays::read(SampleKey key, std::span<std::byte* const> places) const {
  const auto [jitter, random_window] = augmentation_.draw(key);
  const Shot shot{shape_, random_window ? random_window(shape_) : whole_image(shape_), shape_, jitter};
  std::size_t field = 0;
  for (const PixelColumn& column : moving_) column.read(key.id, shot, places[field++]);
  for (const Column& column : others_) column.read(key.id, places[field++]);
}

}  // namespace lockstep
