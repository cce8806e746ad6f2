#include "worker/tasks/image_input.h"

#include <ATen/core/List.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/index.h>
#include <ATen/ops/where.h>

#include "base/names.h"
#include "loader/download.h"
#include "loader/formats/formats.h"
#include "loader/formats/generated.h"
#include "worker/parallel/replica.h"

namespace lockstep {
namespace {

constexpr std::size_t kResidentLimit = std::size_t{1} << 30;
constexpr std::int64_t kDemoClasses = 10;

std::filesystem::path data_folder(const TaskConfig& task) {
  return task.datadir().empty() ? "data/" + task.dataset() : task.datadir();
}

void download_published(const TaskConfig& task, Pulse& pulse) {
  PublishedSet set = find_named(published_sets(), "data set", task.dataset());
  if (!task.download_url().empty()) set.url = task.download_url();
  download(set, data_folder(task), [&] { pulse.beat(); });
}

std::unique_ptr<ImageSource> open_source(const TaskConfig& task, Split split, ImageShape shape) {
  const std::int64_t count =
      split == Split::kTrain ? task.generated_samples() : task.generated_eval_samples();
  const bool demo = task.dataset() == "demo";
  if (task.fake_data()) {
    const std::int64_t usual =
        demo ? kDemoClasses : find_named(published_sets(), "data set", task.dataset()).classes;
    return generate_noise(split, count, shape, task.num_classes() > 0 ? task.num_classes() : usual);
  }
  if (demo && task.datadir().empty()) return generate_digits(split, count);
  return open_images({data_folder(task), split, task.num_classes()}, task.dataset());
}

at::Tensor per_channel(const google::protobuf::RepeatedField<double>& values) {
  return copy_to_device(std::as_bytes(std::span(values.data(), values.size())), at::kCPU).view(at::kDouble);
}

}  // namespace

ImageInput::ImageInput(const Context& context) : channels_last_(context.config.runtime().channels_last()) {
  const TaskConfig& task = context.config.task();
  const auto side = static_cast<int>(task.image_size());
  shape_ = {side, side, static_cast<int>(task.channels())};
  if (task.download()) download_published(task, context.activity.pulse());
  if (context.config.trainer().mode() != "eval") open(Split::kTrain, context);
  if (context.config.trainer().mode() != "train") open(Split::kEval, context);

  // As long as a row of pixels, since a loop over three channels does not vectorise.
  const auto as_row = [&](const at::Tensor& values) {
    return values.expand({side, shape_.channels})
        .contiguous()
        .to(context.device.where(), weight_type(context.config));
  };
  scale_ = as_row(per_channel(task.stddev()).mul(255).reciprocal());
  shift_ = as_row(per_channel(task.mean()).div(per_channel(task.stddev())).neg());
  framed_positions_ = at::arange(1, side + 1, at::TensorOptions(at::kLong).device(context.device.where()));
}

void ImageInput::open(Split split, const Context& context) {
  const TaskConfig& task = context.config.task();
  const std::shared_ptr<const ImageSource> source = open_source(task, split, shape_);
  if (task.num_classes() > 0 && task.num_classes() < source->classes()) {
    throw bad_input("the data has {} classes, but --num_classes is {}", source->classes(),
                    task.num_classes());
  }
  classes_ = std::max(task.num_classes(), source->classes());

  Augmentation augmentation;
  if (split == Split::kTrain && task.augment()) {
    augmentation = {context.config.trainer().seed(), static_cast<int>(task.crop_padding()), task.flip()};
  }
  const std::string& wanted = context.config.runtime().device_data();
  const bool small = !source->decodes() && source->distinct_images() * shape_.bytes() <= kResidentLimit;
  const bool resident = wanted == "true" || (wanted == "auto" && context.device.is_gpu() && small);

  Part& part = parts_[split];
  part.augmented = augmentation.any();
  part.dataset = std::make_unique<ImageDataset>(
      source, shape_, augmentation,
      resident ? ImageDataset::Delivery::kPlans : ImageDataset::Delivery::kPixels);
  if (!resident) return;
  const at::Tensor images =
      at::empty({source->distinct_images(), shape_.height, shape_.width, shape_.channels}, at::kByte);
  for (std::int64_t id = 0; id < images.size(0); ++id) {
    part.dataset->read_image(id, {}, images.data_ptr<std::uint8_t>() + (id * shape_.bytes()));
  }
  part.resident = images.to(context.device.where());
  if (part.augmented) part.resident = at::constant_pad_nd(part.resident, {0, 0, 1, 1, 1, 1});
}

// apply_jitter() for a whole batch. Positions outside an image are clamped onto its frame.
at::Tensor ImageInput::gather(const Part& part, const at::Tensor& plans) const {
  if (!part.augmented) return part.resident.index_select(0, plans.select(1, 0));
  const Tensors plan = plans.split(1, 1);  // image, dy, dx, mirror; each [N, 1]
  const std::int64_t last = shape_.height + 1;
  const at::Tensor rows = (framed_positions_ + plan[1]).clamp_(0, last);
  const at::Tensor columns =
      (at::where(plan[3].ne(0), last - framed_positions_, framed_positions_) + plan[2]).clamp_(0, last);
  return at::index(part.resident, c10::List<std::optional<at::Tensor>>(
                                      {plan[0].unsqueeze(2), rows.unsqueeze(2), columns.unsqueeze(1)}));
}

at::Tensor ImageInput::prepare(const at::Tensor& field, Split split) const {
  const Part& part = parts_.at(split);
  const at::Tensor pixels = part.resident.defined() ? gather(part, field) : field;
  const at::Tensor images = pixels.to(scale_.scalar_type()).mul_(scale_).add_(shift_).permute({0, 3, 1, 2});
  return channels_last_ ? images : images.contiguous();
}

}  // namespace lockstep
