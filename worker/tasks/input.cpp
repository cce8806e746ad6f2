#include "worker/tasks/input.h"

#include <algorithm>

#include "base/log.h"
#include "base/names.h"
#include "worker/data/image_pipeline.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

constexpr std::size_t kClassesShown = 12;

std::string describe_specs(const std::vector<IoSpec>& specs) {
  std::vector<std::string> parts;
  parts.reserve(specs.size());
  for (const IoSpec& io : specs)
    parts.push_back(fmt::format("{} {} {}", io.name, is_floating(io.type) ? "real" : "integer", io.shape));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

Input::Input(const Context& context, TargetUse use, const OpenSource& open)
    : context_(context), classes_(context.config.task().num_classes()) {
  const TaskConfig& task = context.config.task();
  const auto added =
      std::ranges::find(context.registry.datasets, task.dataset(), &Registry::DatasetEntry::name);
  std::optional<StoredData> stored;
  datasets_ = open_splits(context, [&](Split source, Split split) {
    if (added == context.registry.datasets.end()) {
      if (source == split || !stored) stored = open(context, source, use);
      return make_dataset(*stored, split);
    }
    std::shared_ptr<const Dataset> dataset = added->open(task, source);
    describe(*dataset, {}, true);
    return dataset;
  });
  if (class_names_.empty()) return;
  // A stray folder or a misspelt label shows here, as a class too many.
  const auto shown = std::span(class_names_).first(std::min(class_names_.size(), kClassesShown));
  log::info("{} classes: {}{}", class_names_.size(), fmt::join(shown, ", "),
            shown.size() < class_names_.size() ? ", ..." : "");
}

Input::~Input() = default;

std::shared_ptr<const Dataset> Input::make_dataset(const StoredData& data, Split split) {
  if (data.targets) {
    classes_ = std::max(classes_, data.targets->classes);
    class_names_ = data.targets->class_names;
  }
  std::vector<std::string> names;
  std::shared_ptr<const Dataset> dataset;
  if (data.images && data.targets) {
    if (!images_)
      images_ = std::make_unique<ImagePipeline>(context_.device.where(), image_settings(context_));
    dataset = images_->open(data.images, data.targets->column, data.frames, split);
  } else {
    std::vector<Column> columns = data.arrays;
    std::ranges::transform(columns, std::back_inserter(names), &Column::name);
    if (data.targets) columns.push_back({kTargetField, data.targets->column.values});
    dataset = std::make_shared<ColumnDataset>(std::move(columns));
  }
  describe(*dataset, names, data.targets.has_value());
  return dataset;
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
  if (!before.empty() && describe_specs(before) != describe_specs(specs))
    throw bad_input("a training sample is ({}), but an evaluation sample is ({})", describe_specs(before),
                    describe_specs(specs));
  if (has_target) target_ = specs.back();
  inputs_.assign(specs.begin(), specs.end() - (has_target ? 1 : 0));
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
