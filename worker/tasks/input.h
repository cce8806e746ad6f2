#pragma once

#include "loader/image/pixel_column.h"
#include "worker/core/metrics.h"
#include "worker/tasks/sources.h"

namespace lockstep {

class ImagePipeline;
class PythonSource;

// A Sample is a micro-batch on the device, as a model and a loss take it.
struct Sample {
  Tensors inputs;
  at::Tensor target;  // The target is undefined if the data has none.
};

// An Input takes the configured data from its files to the model's inputs.
class Input {
 public:
  // Downloads if asked to, and opens the splits that the mode uses.
  Input(const Context& context, TargetUse use, const OpenSource& open = open_source);
  ~Input();

  const Dataset& dataset(Split split) const { return *datasets_.at(split); }
  const Datasets& datasets() const { return datasets_; }
  bool takes_images() const { return images_ != nullptr; }
  // These are a sample's inputs. Images are [C, H, W], and clips [C, frames, H, W].
  const std::vector<IoSpec>& inputs() const { return inputs_; }
  const std::optional<IoSpec>& target() const { return target_; }
  // Returns 0 unless the targets are class numbers, and the number of classes is known.
  std::int64_t classes() const { return classes_; }
  const std::vector<std::string>& class_names() const { return class_names_; }
  // Returns whether a target is a 0 or 1 for each class.
  bool multi_label() const { return multi_label_; }
  // Returns the dimension of the first input that an image's rows would lie along. The columns come next.
  std::int64_t row_axis() const;
  // Returns null unless the data comes from a data_source.
  PythonSource* python() const { return python_.get(); }
  // Returns the samples for Task::examples().
  std::vector<Example> examples(std::int64_t count) const;

  Sample prepare(const Tensors& fields, Split split, bool channels_last) const;
  // Returns the target that prepare() would give, without preparing the inputs.
  at::Tensor target_of(const Tensors& fields) const;

 private:
  void open_stored(TargetUse use, const OpenSource& open);
  void open_python(TargetUse use);
  std::shared_ptr<const Dataset> make_dataset(const StoredData& data, Split split);
  std::shared_ptr<const Dataset> open_images(const StoredData& data, const Column& targets, Split split);
  std::shared_ptr<const Dataset> open_arrays(const StoredData& data, Split split);
  void log_understanding(const std::optional<Targets>& targets) const;
  at::Tensor converted(const at::Tensor& field) const;
  void describe(const Dataset& dataset, const std::vector<std::string>& names, bool has_target);

  const Context& context_;
  std::unique_ptr<ImagePipeline> images_;
  std::shared_ptr<PythonSource> python_;
  Datasets datasets_;
  std::vector<IoSpec> inputs_;
  std::optional<IoSpec> target_;
  std::int64_t classes_ = 0;
  std::vector<std::string> class_names_;
  bool multi_label_ = false;
  std::optional<Planes> planes_;  // This is the layout of the only input, if that is an image.
};

}  // namespace lockstep
