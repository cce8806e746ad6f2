// This part of Input says what the data is: to the model, in the log, and as examples for the contact sheet.

#include <ATen/ops/stack.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "worker/data/pictures.h"
#include "worker/data/summary.h"
#include "worker/tasks/input.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

std::string describe_specs(const std::vector<IoSpec>& specs) {
  std::vector<std::string> parts;
  parts.reserve(specs.size());
  for (const IoSpec& io : specs)
    parts.push_back(fmt::format("{} {} {}", io.name.empty() ? "input" : io.name,
                                is_floating(io.type) ? "real" : "integer", io.shape));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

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
  // The targets of one split may happen to be whole numbers.
  if (has_target && target_ && (is_floating(target_->type) || is_floating(specs.back().type)))
    before.back().type = specs.back().type = Element::kFloat32;
  // Evaluation may take any size where training has a fixed one.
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

// A stray folder or a misspelt label shows in this log, as a class too many.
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
    if (image.dim() == 4) image = image.select(1, 0);  // A clip shows its first frame.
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

}  // namespace lockstep
