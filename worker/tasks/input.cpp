#include "worker/tasks/input.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "loader/hold_out.h"
#include "loader/python/source.h"
#include "worker/core/batch.h"
#include "worker/data/image_pipeline.h"
#include "worker/data/pictures.h"
#include "worker/data/summary.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

constexpr std::string_view kAugmentationSettings =
    "augment crop_padding flip random_resized_crop crop_scale crop_ratio";

std::string describe_specs(const std::vector<IoSpec>& specs) {
  std::vector<std::string> parts;
  parts.reserve(specs.size());
  for (const IoSpec& io : specs)
    parts.push_back(fmt::format("{} {} {}", io.name.empty() ? "input" : io.name,
                                is_floating(io.type) ? "real" : "integer", io.shape));
  return fmt::format("{}", fmt::join(parts, ", "));
}

using Takes = Registry::ModelEntry::Takes;

Takes model_takes(const Context& context) {
  if (context.imported != nullptr) return Takes::kFeatures;
  const auto& models = context.registry.models;
  const auto entry = std::ranges::find(models, context.config.task().model(), &Registry::ModelEntry::name);
  return entry == models.end() ? Takes::kUnstated : entry->takes;
}

// A view of images as [N, C, H, W], where the model needs that.
Array laid_out_for_model(Array images, Planes planes, const Context& context) {
  const Shape wanted{planes.shape.channels, planes.shape.height, planes.shape.width};
  const Signature* model = context.signature();
  if (model != nullptr ? model->inputs[0].shape != wanted : model_takes(context) != Takes::kImages)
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

PythonSource::BatchSpec batch_spec_of(const Context& context) {
  PythonSource::BatchSpec spec{.inputs = {""}, .seed = context.config.trainer().seed(), .ignores = true};
  if (context.resume != nullptr && context.resume->records_samples) {
    spec.run_folder = fs::absolute(context.config.trainer().model_dir());
    spec.same_samples = context.resume->same_samples;
    spec.takes_digests = context.rank.host.rank() == 0;
  }
  const Signature* model = context.signature();
  if (model == nullptr) return spec;
  spec.inputs.clear();
  std::ranges::transform(model->inputs, std::back_inserter(spec.inputs), &IoSpec::name);
  std::ranges::transform(model->inputs, std::back_inserter(spec.shapes), &IoSpec::shape);
  spec.model_loss = model->returns_loss;
  spec.any_target = model->returns_loss || context.mode().predicts;
  // The binary loss of one logit ignores no label.
  if (const auto& io = model->prediction) spec.ignores = io->shape != Shape(io->shape.size(), 1);
  spec.may_vary = true;
  spec.probes_shapes =
      context.rank.device.can_capture();  // a CUDA graph and cuDNN's plans pay off for even shapes
  spec.one_size_in_training = mixing_settings(context).has_value();
  return spec;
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
  if (context_.mode().predicts) {  // the readers have made them up
    first_targets.reset();
    target_.reset();
  }
  log_understanding(first_targets);
  if (added != context_.registry.datasets.end()) context_.summary->settings.clear();  // it may have read any
}

void Input::open_python(TargetUse use) {
  const ReadOptions read_options = context_.read_options();
  const Signature* model = context_.signature();
  PythonSource::BatchSpec spec = batch_spec_of(context_);
  // The labels are not read ahead, so the model says how many classes there are. One logit stands for two.
  if (use == TargetUse::kClasses && model != nullptr && model->prediction)
    classes_ = std::max<std::int64_t>(2, count_elements(model->prediction->shape));
  if (use == TargetUse::kClasses && !spec.model_loss && !read_options.predicts) spec.classes = classes_;
  read_options.mark_used(model == nullptr ? "data_source num_classes" : "data_source");

  python_ = std::make_shared<PythonSource>(data_process_settings(context_), spec);
  datasets_ = open_splits(context_, [&](Split source, Split split) {
    if (!python_->has(source)) {
      throw bad_input("{} gives no {}", context_.config.task().data_source(),
                      source == Split::kTrain
                          ? "training data"
                          : "evaluation data; pass --validation_fraction 0.1 or --mode train");
    }
    const PythonSource::Opened opened = python_->open(source, split);
    if (!opened.has_target && use != TargetUse::kAsStored && !read_options.predicts)
      throw bad_input("the samples of {} have no target, which --task {} needs", opened.origin,
                      context_.config.task().kind());
    read_options.summary->origins[source] = opened.origin;
    if (class_names_.empty() && std::ssize(opened.class_names) == classes_) class_names_ = opened.class_names;
    if (is_ragged(opened.dataset->fields())) read_options.mark_used("group_by_length");
    describe(*opened.dataset, names_of(opened.dataset->fields()), opened.has_target);
    return opened.dataset;
  });
  log_understanding(std::nullopt);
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
  if (model_takes(context_) == Takes::kUnstated) read_options.mark_used("image_size channels");

  ImageSettings settings = image_settings(context_);
  settings.augmentation.photometric = {};
  std::shared_ptr<const Dataset> dataset;
  if (auto planes = data.arrays.size() == 1 ? planes_of(columns[0].field().shape) : std::nullopt) {
    const ImageShape shape = planes->shape;
    columns[0].values = laid_out_for_model(columns[0].values, *planes, context_);
    planes->channels_last =
        planes->channels_last && columns[0].values.strides == data.arrays[0].values.strides;
    planes_ = planes;
    // They keep their size, so these two can only confirm it.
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

// A stray folder or a misspelt label shows here, as a class too many.
void Input::log_understanding(const std::optional<Targets>& targets) const {
  if (targets && targets->classes > 0)
    log_classes(count_classes(*targets), class_names_,
                multi_label_ ? "classes, any number for a sample" : "classes");
  ImageSettings settings = image_settings(context_);
  if (!images_) settings.augmentation.photometric = {};
  const std::string scaling =
      python_    ? "as the data set gives it"
      : !images_ ? "as stored"
                 : fmt::format("scaled to [0, 1], then normalised with mean {} and stddev {}", settings.mean,
                               settings.stddev);
  log::info("a sample is {}, {}{}", describe_specs(inputs_), scaling,
            target_ ? "; " + describe_specs({*target_}) : "");
  if (!planes_ || !datasets_.contains(Split::kTrain)) return;
  const bool moves = target_ && planes_over(target_->shape, planes_->shape);
  const bool values = target_ && !moves && classes_ == 0;
  context_.summary->may_leave_coordinates =
      values && !python_ && settings.augmentation.moves_pixels() && count_elements(target_->shape) > 1;
  log::info("augmentation: {}{}", describe_augmentation(settings.augmentation),
            !settings.augmentation.moves_pixels() ? ""
            : moves                               ? "; the target moves with its image"
            : values                              ? "; the target stays as it is"
                                                  : "");
}

std::vector<Example> Input::examples(std::int64_t count) const {
  if (!planes_) return {};
  const Dataset& training = dataset(Split::kTrain);
  const Permutation order(training.size(), Random(Purpose::kOrder, {}));
  std::vector<Example> examples;
  Tensors images;
  for (std::int64_t i = 0; i < std::min(count, training.size()); ++i) {
    Tensors fields;
    try {
      fields = read_sample(training, order(i), context_.rank.device.where());
    } catch (const BadSample&) {
      if (!context_.config.task().skip_bad_files()) throw;
      continue;
    }
    const Sample sample = prepare(fields, Split::kTrain, false);
    at::Tensor image = sample.inputs[0][0];
    if (image.dim() == 4) image = image.select(1, 0);  // a clip's first frame
    images.push_back(images_ ? images_->restored(image) : image);
    Example& example = examples.emplace_back();
    if (!target_) continue;
    if (const auto planes = planes_over(target_->shape, planes_->shape)) {
      example.mask = picture_of(sample.target[0], *planes, range_of(sample.target));
    } else {
      const at::Tensor values = sample.target.to(at::kCPU, at::kDouble).contiguous();
      example.label =
          describe_target({values.const_data_ptr<double>(), static_cast<std::size_t>(values.numel())},
                          classes_, class_names_);
    }
  }
  if (images.empty()) return {};
  const Bounds range = images_ ? Bounds{0, 1} : range_of(at::stack(images));
  for (std::size_t i = 0; i < images.size(); ++i) examples[i].image = picture_of(images[i], *planes_, range);
  return examples;
}

void Input::describe(const Dataset& dataset, const std::vector<std::string>& names, bool has_target) {
  std::vector<IoSpec> specs;
  for (const Field& field : dataset.fields()) {
    const bool whole = field.type == Field::Type::kInt64 || field.type == Field::Type::kUint8;
    specs.push_back({specs.size() < names.size() ? names[specs.size()] : "",
                     whole ? Element::kInt64 : Element::kFloat32, field.shape});
  }
  if (specs.size() < (has_target ? 2 : 1) || dataset.size() == 0)
    throw bad_input("the data set has no samples, or no inputs");
  if (images_) specs[0] = {"", Element::kFloat32, images_->shape()};

  std::vector<IoSpec> before = inputs_;
  if (target_) before.push_back(*target_);
  if (has_target) specs.back().name = kTargetField;
  // One split's values may happen to be whole numbers.
  if (has_target && target_ && (is_floating(target_->type) || is_floating(specs.back().type)))
    before.back().type = specs.back().type = Element::kFloat32;
  // Evaluation may take any size where training has one.
  for (std::size_t i = 0; i < std::min(before.size(), specs.size()); ++i) {
    const auto allows = [](std::int64_t free, std::int64_t size) { return free == size || free < 0; };
    if (std::ranges::equal(specs[i].shape, before[i].shape, allows)) specs[i].shape = before[i].shape;
  }
  if (!before.empty() && describe_specs(before) != describe_specs(specs))
    throw bad_input("a training sample is ({}), but an evaluation sample is ({})", describe_specs(before),
                    describe_specs(specs));
  if (has_target) target_ = specs.back();
  inputs_.assign(specs.begin(), specs.end() - (has_target ? 1 : 0));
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
