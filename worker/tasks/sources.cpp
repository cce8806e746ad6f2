#include "worker/tasks/sources.h"

#include <algorithm>

#include "base/names.h"
#include "base/text.h"
#include "loader/download.h"
#include "loader/formats/generated.h"

namespace lockstep {
namespace {

constexpr std::int64_t kDemoClasses = 10;
constexpr std::int64_t kImagenetClasses = 1000;

fs::path data_path(const TaskConfig& task) {
  return task.datadir().empty() ? "data/" + task.dataset() : task.datadir();
}

fs::path cache_folder(const TaskConfig& task) {
  if (!task.cache_dir().empty()) return task.cache_dir();
  const fs::path home = environment_value("HOME").value_or(".");
  return fs::path(environment_value("XDG_CACHE_HOME").value_or(home / ".cache")) / "lockstep" / "data";
}

// Also refuses a name that nothing answers to.
std::int64_t usual_classes(const Context& context) {
  struct Known {
    std::string name;
    std::int64_t classes;
  };
  std::vector<Known> known{{"demo", kDemoClasses}, {"imagenet", kImagenetClasses}};
  for (const PublishedSet& set : published_sets()) known.push_back({set.name, set.classes});
  for (const auto& added : context.registry.datasets) known.push_back({added.name, 0});
  return find_named(known, "data set", context.config.task().dataset()).classes;
}

// Noise that fits an imported model. Its last input is taken for the target of the loss that it carries.
StoredData noise_for(const Signature& model, Split split, std::int64_t count, TargetUse use) {
  StoredData data;
  for (const Port& port : model.inputs) {
    if (std::ranges::count(port.shape, -1) > 0)
      throw bad_input("--fake_data needs a fixed shape, but the model's input '{}' has {}", port.name,
                      port.shape);
    data.arrays.push_back(noise_column(split, count, to_lower(port.name), port.type, port.shape));
  }
  if (model.returns_loss && data.arrays.size() > 1) {
    data.targets = {data.arrays.back()};
    data.arrays.pop_back();
  } else if (model.prediction && use != TargetUse::kAsStored) {
    const bool classes = use == TargetUse::kClasses;
    data.targets = {noise_column(split, count, "target", classes ? Element::kInt64 : Element::kFloat32,
                                 classes ? Shape() : model.prediction->shape)};
  }
  return data;
}

StoredData fake_data(const Context& context, Split split, std::int64_t count, TargetUse use) {
  const TaskConfig& task = context.config.task();
  const auto side = static_cast<int>(task.image_size());
  const ImageShape shape{side, side, static_cast<int>(task.channels())};
  std::int64_t classes = usual_classes(context);
  if (context.signature() != nullptr) {
    const Signature& model = *context.signature();
    const bool classifies_images = use == TargetUse::kClasses && model.prediction &&
                                   model.prediction->shape.size() == 1 &&
                                   model.inputs.size() == (model.returns_loss ? 2 : 1) &&
                                   model.inputs[0].shape == Shape{shape.channels, side, side};
    if (!classifies_images) return noise_for(model, split, count, use);
    classes = model.prediction->shape[0];
  }
  return generate_noise(split, count, shape, task.num_classes() > 0 ? task.num_classes() : classes);
}

}  // namespace

StoredData open_source(const Context& context, Split split, TargetUse use) {
  const TaskConfig& task = context.config.task();
  usual_classes(context);
  if (task.download()) {
    PublishedSet set = find_named(published_sets(), "data set to download", task.dataset());
    if (!task.download_url().empty()) set.url = task.download_url();
    download(set, data_path(task), [&] { context.activity.pulse().beat(); });
  }
  const std::int64_t count =
      split == Split::kTrain ? task.generated_samples() : task.generated_eval_samples();
  if (task.fake_data()) return fake_data(context, split, count, use);

  const auto cache_side =
      static_cast<int>(task.cache() ? std::max(task.resize_size(), task.image_size()) : 0);
  const DataRequest request{data_path(task),
                            split,
                            task.num_classes(),
                            use,
                            {task.exif_orientation(), cache_side, cache_folder(task)}};
  if (task.dataset() != "demo" || !task.datadir().empty()) return open_data(request, task.dataset());
  class_count(request, kDemoClasses);
  return generate_digits(split, count);
}

}  // namespace lockstep
