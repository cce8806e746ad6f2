// This part of Input opens the data that a Python function gives.

#include <algorithm>

#include "loader/python/source.h"
#include "proto/layers.h"
#include "worker/core/batch.h"
#include "worker/tasks/input.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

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
      context.rank.device.can_capture();  // A CUDA graph and cuDNN's plans pay off for even shapes.
  spec.one_size_in_training = mixing_settings(context).has_value();
  return spec;
}

}  // namespace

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

}  // namespace lockstep
