#include "worker/data/image_pipeline.h"

#include <ATen/core/List.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index.h>
#include <ATen/ops/where.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace lockstep {
namespace {

constexpr std::size_t kResidentLimit = std::size_t{1} << 30;

at::Tensor per_channel(std::span<const double> values) {
  return copy_to_device(std::as_bytes(values), at::kCPU).view(at::kDouble);
}

}  // namespace

std::optional<Planes> moving_target(const Column& targets, ImageShape image, const Augmentation& augmentation,
                                    const ReadOptions& read_options) {
  Shape shape = targets.field().shape;
  const auto planes = planes_over(shape, image);
  std::erase(shape, 1);
  if (!planes && shape.size() > 1 && augmentation.moves_pixels()) {
    read_options.ambiguous(
        bad_input("a target of shape {} does not cover its {}x{} image, so it would stay while the image "
                  "moves; pass --augment=false",
                  targets.field().shape, image.height, image.width));
  }
  if (planes && augmentation.photometric.trivial_augment)
    throw bad_input("--trivial_augment shifts and turns an image, but not a target that covers it");
  return planes;
}

ImagePipeline::ImagePipeline(at::Device device, ImageSettings settings)
    : device_(device), settings_(std::move(settings)), shape_(settings_.shape) {
  const int side = shape_.width;
  if (std::ssize(settings_.mean) > shape_.channels || std::ssize(settings_.stddev) > shape_.channels)
    throw bad_input("the model takes grey images, so --mean and --stddev take one value each");

  // The constants are as long as a row of pixels, since a loop over three channels does not vectorise.
  const auto as_row = [&](const at::Tensor& values) {
    return values.expand({side, shape_.channels}).contiguous().to(device_, settings_.dtype);
  };
  scale_ = as_row(per_channel(settings_.stddev).mul(255).reciprocal());
  shift_ = as_row(per_channel(settings_.mean).div(per_channel(settings_.stddev)).neg());
  framed_positions_ = at::arange(1, side + 1, at::TensorOptions(at::kLong).device(device_));
}

Shape ImagePipeline::shape() const {
  if (frames_ > 0) return {shape_.channels, frames_, shape_.height, shape_.width};
  return {shape_.channels, shape_.height, shape_.width};
}

std::shared_ptr<const Dataset> ImagePipeline::open(const std::shared_ptr<const ImageSource>& source,
                                                   const Column& targets, std::int64_t frames, Split split,
                                                   const ReadOptions& read_options) {
  if (frames_ > 0 && frames != frames_)
    throw bad_input(
        "training clips have {} frames, but evaluation clips have {}; --num_frames takes as many from each",
        frames_, frames);
  frames_ = frames;
  if (split == Split::kTrain && source->loses_its_range()) {
    read_options.ambiguous(bad_input(
        "the images have 16 bits but use 12 or fewer, so they would be nearly black in the 8 that "
        "are read; scale them to the whole range, or save them as an array, which keeps its values"));
  }
  ImageDataset::Options options{shape_, settings_.resize_side};
  if (split == Split::kTrain) options.augmentation = settings_.augmentation;
  const bool suits = !source->decodes() && !options.augmentation.random_crop &&
                     !options.augmentation.photometric.changes_pixels() &&
                     source->size() * shape_.bytes() <= kResidentLimit;
  if (frames > 0 && settings_.keep_on_device == true) throw bad_input("--device_data does not take clips");
  const bool resident = settings_.keep_on_device.value_or(!device_.is_cpu() && suits && frames == 0);
  options.frames = frames;
  if (resident) options.delivery = ImageDataset::Delivery::kPlans;
  if (const auto* array = dynamic_cast<const ImageArray*>(source.get())) {
    options.stored = array->shape();
    if (const auto planes = moving_target(targets, options.stored, options.augmentation, read_options))
      options.moving_targets = resized_like_the_image(targets, *planes, options.stored);
    options.augmentation.repeats_edge = options.moving_targets.has_value();
  }

  const auto dataset = std::make_shared<ImageDataset>(source, targets, options);
  Part& part = parts_[split];
  part.augmented = options.augmentation.jitters();
  part.repeats_edge = options.augmentation.repeats_edge;
  if (!resident) return dataset;
  const at::Tensor images =
      at::empty({source->size(), shape_.height, shape_.width, shape_.channels}, at::kByte);
  for (std::int64_t id = 0; id < images.size(0); ++id)
    dataset->read_plain(id, images.data_ptr<std::uint8_t>() + (id * shape_.bytes()));
  part.resident = images.to(device_);
  if (part.augmented) part.resident = at::constant_pad_nd(part.resident, {0, 0, 1, 1, 1, 1});
  return dataset;
}

// The targets keep their size if an imported model takes them at that size.
PixelColumn ImagePipeline::resized_like_the_image(const Column& targets, Planes planes,
                                                  ImageShape stored) const {
  const ImageShape planes_shape = planes.shape;
  if (!std::ranges::search(settings_.target_shape, Shape{planes_shape.height, planes_shape.width}).empty())
    return {targets, planes, planes_shape.height, planes_shape.width};
  const int side = std::max(1, shape_.height * planes_shape.height / stored.height);
  return {targets, planes, side, side};
}

// Does apply_jitter() for a whole batch. Positions outside an image are clamped onto its frame or its edge.
at::Tensor ImagePipeline::gather(const Part& part, const at::Tensor& plans) const {
  if (!part.augmented) return part.resident.index_select(0, plans.select(1, 0));
  const Tensors plan = plans.split(1, 1);  // image, dy, dx, mirror; each [N, 1]
  const std::int64_t last = shape_.height + 1;
  const std::int64_t inset = part.repeats_edge ? 1 : 0;
  const at::Tensor rows = (framed_positions_ + plan[1]).clamp_(inset, last - inset);
  const at::Tensor columns = (at::where(plan[3].ne(0), last - framed_positions_, framed_positions_) + plan[2])
                                 .clamp_(inset, last - inset);
  return at::index(part.resident, c10::List<std::optional<at::Tensor>>(
                                      {plan[0].unsqueeze(2), rows.unsqueeze(2), columns.unsqueeze(1)}));
}

at::Tensor ImagePipeline::prepare(const at::Tensor& field, Split split, bool channels_last) const {
  const Part& part = parts_.at(split);
  const at::Tensor pixels = part.resident.defined() ? gather(part, field) : field;
  const at::Tensor images = pixels.to(scale_.scalar_type()).mul_(scale_).add_(shift_).movedim(-1, 1);
  // contiguous() would leave a grey image's strides as they are, and a convolution picks its layout by them.
  return channels_last ? images : images.clone(at::MemoryFormat::Contiguous);
}

at::Tensor ImagePipeline::restored(const at::Tensor& image) const {
  return ((image.movedim(0, -1) - shift_) / scale_ / 255).movedim(-1, 0);
}

}  // namespace lockstep
