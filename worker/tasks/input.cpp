#include "worker/tasks/input.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "base/text.h"
#include "loader/hold_out.h"
#include "worker/data/image_pipeline.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

constexpr std::string_view kAugmentationSettings =
    "augment crop_padding flip random_resized_crop crop_scale crop_ratio";

// Returns a blank entry for an imported model, and for a name that will be refused when the model is built.
Registry::ModelEntry model_entry(const Context& context) {
  const auto& models = context.registry.models;
  const auto entry = std::ranges::find(models.rbegin(), models.rend(), context.config.task().model(),
                                       &Registry::ModelEntry::name);
  return entry == models.rend() ? Registry::ModelEntry() : *entry;
}

// Returns a view of the images as [N, C, H, W], if the model needs that.
Array laid_out_for_model(Array images, Planes planes, const Context& context) {
  const Shape wanted{planes.shape.channels, planes.shape.height, planes.shape.width};
  const Signature* model = context.signature();
  if (model != nullptr ? model->inputs[0].shape != wanted
                       : model_entry(context).takes != Registry::ModelEntry::Takes::kImages)
    return images;
  for (Shape* list : {&images.shape, &images.strides}) {
    if (list->size() == 3) list->insert(list->begin() + 1, 1);
    if (planes.channels_last) std::rotate(list->begin() + 1, list->end() - 1, list->end());
  }
  return images;
}

std::shared_ptr<const Dataset> without(const std::vector<std::int64_t>& skipped,
                                       std::shared_ptr<const Dataset> all) {
  if (skipped.empty()) return all;
  log::info("--skip_labels leaves out {} of {}", skipped.size(), count_of(all->size(), "sample"));
  std::vector<std::int64_t> ids;
  std::ranges::set_difference(std::views::iota(std::int64_t{0}, all->size()), skipped,
                              std::back_inserter(ids));
  return subset(std::move(all), std::move(ids));
}

}  // namespace

Input::Input(const Context& context, TargetUse use, const OpenSource& open)
    : context_(context), classes_(context.config.task().num_classes()) {
  context.config.task().data_source().empty() ? open_stored(use, open) : open_python(use);
}

void Input::open_stored(TargetUse use, const OpenSource& open) {
  const TaskConfig& task = context_.config.task();
  const auto added =
      std::ranges::find(context_.registry.datasets, task.dataset(), &Registry::DatasetEntry::name);
  std::optional<StoredData> stored;
  std::optional<Targets> first_targets;
  datasets_ = open_splits(context_, [&](Split source, Split split) {
    if (added == context_.registry.datasets.end()) {
      if (source == split || !stored) stored = open(context_, source, use);
      if (!first_targets) first_targets = stored->targets;
      return make_dataset(*stored, split);
    }
    std::shared_ptr<const Dataset> dataset = added->open(task, source);
    describe(*dataset, {}, true);
    return dataset;
  });
  if (context_.mode().predicts) {  // The readers have made the targets up.
    first_targets.reset();
    target_.reset();
  }
  log_understanding(first_targets);
  // A registered data set may have read any setting.
  if (added != context_.registry.datasets.end()) context_.summary->settings.clear();
}

Input::~Input() = default;

std::shared_ptr<const Dataset> Input::make_dataset(const StoredData& data, Split split) {
  const auto& targets = data.targets;
  if (!targets) return open_arrays(data, split);
  classes_ = std::max(classes_, targets->classes);
  if (class_names_.empty()) class_names_ = targets->class_names;
  multi_label_ = multi_label_ || targets->multi_label;
  if (split == Split::kTrain)
    context_.summary->classes = {targets->classes, targets->class_names, targets->multi_label};
  return without(targets->unlabelled,
                 data.images ? open_images(data, targets->column, split) : open_arrays(data, split));
}

std::shared_ptr<const Dataset> Input::open_images(const StoredData& data, const Column& targets,
                                                  Split split) {
  const ReadOptions read_options = context_.read_options();
  read_options.mark_used("image_size channels mean stddev resize_size device_data");
  read_options.mark_used("trivial_augment color_jitter random_erasing");
  read_options.mark_used(kAugmentationSettings);
  if (data.images->has_files()) read_options.mark_used("exif_orientation cache");
  if (data.images->decodes()) read_options.mark_used("skip_bad_files");
  if (!images_)
    images_ = std::make_unique<ImagePipeline>(context_.rank.device.where(), image_settings(context_));
  planes_ = {images_->settings().shape};
  auto dataset = images_->open(data.images, targets, data.frames, split, read_options);
  describe(*dataset, {}, true);
  return dataset;
}

std::shared_ptr<const Dataset> Input::open_arrays(const StoredData& data, Split split) {
  const ReadOptions read_options = context_.read_options();
  std::vector<Column> columns = data.arrays;
  std::vector<std::string> names;
  std::ranges::transform(columns, std::back_inserter(names), &Column::name);
  if (data.targets) columns.push_back({kTargetField, data.targets->column.values});
  read_options.mark_used(model_entry(context_).settings);

  ImageSettings settings = image_settings(context_);
  settings.augmentation.photometric = {};
  std::shared_ptr<const Dataset> dataset;
  if (auto planes = data.arrays.size() == 1 ? planes_of(columns[0].field().shape) : std::nullopt) {
    const ImageShape shape = planes->shape;
    columns[0].values = laid_out_for_model(columns[0].values, *planes, context_);
    planes->channels_last =
        planes->channels_last && columns[0].values.strides == data.arrays[0].values.strides;
    planes_ = planes;
    // Arrays keep their size, so --image_size and --channels can only confirm it.
    if (shape.height == settings.shape.height && shape.width == settings.shape.width)
      read_options.mark_used("image_size");
    if (shape.channels == settings.shape.channels) read_options.mark_used("channels");
    read_options.mark_used(kAugmentationSettings);
    if (split == Split::kTrain && settings.augmentation.moves_pixels()) {
      const auto targets = data.targets
                               ? moving_target(columns.back(), shape, settings.augmentation, read_options)
                               : std::nullopt;
      dataset = std::make_shared<AugmentedArrays>(columns, *planes, targets, settings.augmentation);
    }
  }
  if (!dataset) dataset = std::make_shared<ColumnDataset>(std::move(columns));
  describe(*dataset, names, data.targets.has_value());
  return dataset;
}

std::int64_t Input::row_axis() const {
  const Shape& shape = inputs_[0].shape;
  const std::optional<Planes> planes = planes_ ? planes_ : planes_of(shape);
  return planes && planes->channels_last ? 0 : std::ssize(shape) - 2;
}

Sample Input::prepare(const Tensors& fields, Split split, bool channels_last) const {
  Sample sample{.target = target_of(fields)};
  for (std::size_t i = 0; i < inputs_.size(); ++i)
    sample.inputs.push_back(images_ ? images_->prepare(fields[i], split, channels_last)
                                    : converted(fields[i]));
  return sample;
}

at::Tensor Input::target_of(const Tensors& fields) const {
  return target_ ? converted(fields.back()) : at::Tensor();
}

at::Tensor Input::converted(const at::Tensor& field) const {
  return field.is_floating_point() ? field.to(context_.weight_type()) : field;
}

}  // namespace lockstep
