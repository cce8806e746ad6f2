#include <ATen/ops/arange.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/where.h>

#include <numeric>

#include "base/log.h"
#include "loader/formats/labels.h"
#include "loader/points/shapes.h"
#include "worker/data/open.h"
#include "worker/data/summary.h"
#include "worker/tasks/measures.h"
#include "worker/tasks/one_model_task.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr double kPenalty = 0.001;
constexpr std::int64_t kFakeCategories = 16;
constexpr std::int64_t kFakeParts = 3;  // per category

// Returns how far each sample's transform is from a rotation, summed over the samples.
at::Tensor skew_of(const at::Tensor& transforms) {
  const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
  const at::Tensor identity = at::eye(transforms.size(1), transforms.options());
  return at::linalg_vector_norm((transforms.bmm(transforms.transpose(1, 2)) - identity).flatten(1), 2, {1})
      .sum();
}

class PointTask : public OneModelTask {
 public:
  std::vector<std::string> class_names() const override { return class_names_; }

 protected:
  PointTask(const Context& context, bool segmenting) : OneModelTask(context) {
    const TaskConfig& task = context.config.task();
    const ShapeList training = list(Split::kTrain);
    class_names_ = training.categories;
    std::vector<std::int64_t> parts;
    if (segmenting) {
      parts = task.fake_data() ? std::vector(class_names_.size(), kFakeParts) : count_parts(training);
      class_names_.clear();
      for (std::size_t category = 0; category < parts.size(); ++category) {
        for (std::int64_t part = 1; part <= parts[category]; ++part)
          class_names_.push_back(fmt::format("{} {}", training.categories[category], part));
      }
    }
    const DataRequest request{
        .path = data_path(task), .classes = task.num_classes(), .read_options = context.read_options()};
    request.read_options.mark_used(task.fake_data() ? "augment" : "augment skip_bad_files");
    if (class_names_.size() == 1) check_several_classes(request.path.string(), class_names_.front(), request);
    const std::int64_t outputs = lockstep::class_count(request, std::ssize(class_names_));
    const auto open = [&](Split source, Split use) {
      return std::make_shared<Shapes>(list(source),
                                      Shapes::Options{task.num_points(), context.config.trainer().seed(),
                                                      use == Split::kTrain && task.augment(), parts,
                                                      task.fake_data() ? generated_count(task, source) : 0});
    };
    Datasets datasets = open_splits(context, open);
    std::vector<std::int64_t> counts(training.categories.size());
    for (const ShapeList::Entry& entry : training.entries) ++counts[entry.category];
    if (!task.fake_data()) log_classes(counts, training.categories, "categories");
    log::info("a sample is {} points, scaled into the unit sphere; augmentation: {}", task.num_points(),
              task.augment() ? "turns and jitter" : "none");
    start(std::move(datasets),
          context.registry.make_model({task, {task.num_points(), 3}, outputs}, task.kind()));
  }

 private:
  ShapeList list(Split split) const {
    const TaskConfig& task = context().config.task();
    std::vector<std::string> chosen(task.class_choice().begin(), task.class_choice().end());
    if (!task.fake_data()) {
      context().read_options().found(split, {data_path(task)});
      return list_shapes(data_path(task), split, chosen, task.encoding());
    }
    note_generated(context().read_options(), split, "noise");
    while (task.class_choice().empty() && std::ssize(chosen) < kFakeCategories)
      chosen.push_back(fmt::format("noise{}", chosen.size()));
    return {.categories = chosen};
  }

  Tensors model_inputs(const Batch& batch, Split /*split*/) const override {
    return {batch.field("points").to(context().weight_type())};
  }

  // All shapes have equally many points, so a mean over shapes is a mean over points.
  at::Tensor summed_loss(const Tensors& outputs, const Batch& batch, bool training) const override {
    const at::Tensor& labels = batch.field(kTargetField);
    const at::Tensor loss =
        summed_cross_entropy(outputs[0], labels) / (labels.dim() == 1 ? 1 : labels.size(1));
    return training && outputs.size() > 1 ? loss + (kPenalty * skew_of(outputs[1])) : loss;
  }

  std::vector<std::string> class_names_;
};

class ShapeClassification : public PointTask {
 public:
  explicit ShapeClassification(const Context& context) : PointTask(context, false) {}

 private:
  Tensors summed_measures(const Tensors& outputs, const Batch& batch) const override {
    return {outputs[0].argmax(1).eq(batch.field(kTargetField)).sum()};
  }
  std::size_t measures() const override { return 1; }
  void report(std::span<const double> sums, double shapes, Evaluation& evaluation) const override {
    add_accuracy(evaluation, sums[0], shapes);
  }
};

class PartSegmentation : public PointTask {
 public:
  explicit PartSegmentation(const Context& context) : PointTask(context, true) {}

 private:
  // As in ShapeNet, only the parts of a shape's category compete, and a part that is rightly absent scores 1.
  Tensors summed_measures(const Tensors& outputs, const Batch& batch) const override {
    const at::Tensor& labels = batch.field(kTargetField);
    const at::Tensor& range = batch.field("part_range");
    const at::Tensor parts = at::arange(outputs[0].size(2), labels.options());
    const at::Tensor allowed = parts.ge(range.narrow(1, 0, 1)).logical_and(parts.lt(range.narrow(1, 1, 1)));
    const at::Tensor chosen = outputs[0].masked_fill(allowed.logical_not().unsqueeze(1), -INFINITY).argmax(2);
    const at::Tensor predicted = chosen.unsqueeze(2).eq(parts);
    const at::Tensor actual = labels.unsqueeze(2).eq(parts);
    const at::Tensor both = predicted.logical_and(actual).sum(1, false, at::kDouble);
    const at::Tensor either = predicted.logical_or(actual).sum(1, false, at::kDouble);
    const at::Tensor overlap = at::where(either > 0, both / either, 1.0);
    return {both.sum(), ((overlap * allowed).sum(1) / allowed.sum(1)).sum()};
  }
  std::size_t measures() const override { return 2; }

  void report(std::span<const double> sums, double shapes, Evaluation& evaluation) const override {
    const double accuracy =
        100 * sums[0] / shapes / static_cast<double>(context().config.task().num_points());
    const double mean_iou = 100 * sums[1] / shapes;
    evaluation.metrics.insert(evaluation.metrics.end(),
                              {{"accuracy", accuracy, Goal::kHigher}, {"mean_iou", mean_iou, Goal::kHigher}});
    evaluation.summary += fmt::format("  points correct {:.2f}%  mean IoU {:.2f}%", accuracy, mean_iou);
    evaluation.accuracy = accuracy;
    evaluation.rank_by("mean_iou");
  }
};

}  // namespace

std::unique_ptr<Task> make_shape_classification(const Context& context) {
  return std::make_unique<ShapeClassification>(context);
}

std::unique_ptr<Task> make_part_segmentation(const Context& context) {
  return std::make_unique<PartSegmentation>(context);
}

}  // namespace lockstep
