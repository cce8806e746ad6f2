#include "worker/tasks/sources.h"

#include <algorithm>

#include "base/names.h"
#include "base/text.h"
#include "loader/download.h"
#include "loader/formats/generated.h"
#include "loader/hold_out.h"
#include "proto/manifest.h"
#include "proto/run_folder.h"
#include "proto/validate.h"

namespace lockstep {
namespace {

constexpr std::int64_t kDemoClasses = 10;
constexpr std::int64_t kImagenetClasses = 1000;

constexpr std::int64_t kFakeFrames = 8;

fs::path cache_folder(const TaskConfig& task) {
  if (!task.cache_dir().empty()) return task.cache_dir();
  const fs::path home = environment_value("HOME").value_or(".");
  return fs::path(environment_value("XDG_CACHE_HOME").value_or(home / ".cache")) / "lockstep" / "data";
}

DataRequest request_for(const TaskConfig& task, Split split, TargetUse use) {
  const auto cache_side =
      static_cast<int>(task.cache() ? std::max(task.resize_size(), task.image_size()) : 0);
  return {data_path(task),
          split,
          task.num_classes(),
          use,
          {task.exif_orientation(), cache_side, cache_folder(task)}};
}

ImageShape image_shape(const TaskConfig& task) {
  const auto side = static_cast<int>(task.image_size());
  return {side, side, static_cast<int>(task.channels())};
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
  for (const IoSpec& io : model.inputs) {
    if (std::ranges::count(io.shape, -1) > 0)
      throw bad_input("--fake_data needs a fixed shape, but the model's input '{}' has {}", io.name,
                      io.shape);
    data.arrays.push_back(noise_column(split, count, to_lower(io.name), io.type, io.shape));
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

StoredData fake_data(const Context& context, Split split, std::int64_t classes, TargetUse use) {
  const TaskConfig& task = context.config.task();
  const std::int64_t count = generated_count(task, split);
  const ImageShape shape = image_shape(task);
  if (context.signature() != nullptr) {
    const Signature& model = *context.signature();
    const bool classifies_images = use == TargetUse::kClasses && model.prediction &&
                                   model.prediction->shape.size() == 1 &&
                                   model.inputs.size() == (model.returns_loss ? 2 : 1) &&
                                   model.inputs[0].shape == Shape{shape.channels, shape.height, shape.width};
    if (!classifies_images) return noise_for(model, split, count, use);
    classes = model.prediction->shape[0];
  }
  return generate_noise(split, count, shape, task.num_classes() > 0 ? task.num_classes() : classes);
}

}  // namespace

Datasets open_splits(const Config& config,
                     const std::function<std::shared_ptr<const Dataset>(Split source, Split use)>& open) {
  const TaskConfig& task = config.task();
  Datasets datasets;
  for (const Split split : {Split::kTrain, Split::kEval}) {
    if (!(split == Split::kTrain ? reads_training_data : reads_evaluation_data)(config.trainer())) continue;
    datasets[split] = task.validation_fraction() > 0 ? hold_out(open(Split::kTrain, split), split,
                                                                task.validation_fraction(), task.split_seed())
                                                     : open(split, split);
  }
  return datasets;
}

fs::path data_path(const TaskConfig& task) {
  return task.datadir().empty() ? "data/" + task.dataset() : task.datadir();
}

std::int64_t generated_count(const TaskConfig& task, Split split) {
  return split == Split::kTrain ? task.generated_samples() : task.generated_eval_samples();
}

StoredData open_source(const Context& context, Split split, TargetUse use) {
  const TaskConfig& task = context.config.task();
  const std::int64_t classes = usual_classes(context);
  if (task.download()) {
    PublishedSet set = find_named(published_sets(), "data set to download", task.dataset());
    if (!task.download_url().empty()) set.url = task.download_url();
    download(set, data_path(task), [&] { context.activity.heartbeat().beat(); });
  }
  if (task.fake_data()) return fake_data(context, split, classes, use);

  const DataRequest request = request_for(task, split, use);
  if (task.dataset() != "demo" || !task.datadir().empty()) return open_data(request, task.dataset());
  class_count(request, kDemoClasses);
  return generate_digits(split, generated_count(task, split));
}

StoredData open_pictures(const Context& context, Split split, TargetUse use) {
  const TaskConfig& task = context.config.task();
  const DataRequest request = request_for(task, split, use);
  StoredData data;
  if (!task.fake_data() && !task.download()) data.images = read_loose_images(request);
  if (!data.images) data = open_source(context, split, use);
  if (data.arrays.size() == 1 && ImageArray::fits(data.arrays[0].values))
    data = {std::make_shared<ImageArray>(data.arrays[0].values)};
  if (data.images && !data.targets)
    data.targets = class_targets(std::vector<std::int32_t>(data.images->size()), 1);
  return data;
}

StoredData open_clips(const Context& context, Split split, TargetUse use) {
  const TaskConfig& task = context.config.task();
  if (!task.fake_data()) return read_clips(request_for(task, split, use), task.num_frames());
  if (context.signature() != nullptr)
    return noise_for(*context.signature(), split, generated_count(task, split), use);
  StoredData data = generate_noise(split, generated_count(task, split), image_shape(task),
                                   task.num_classes() > 0 ? task.num_classes() : kDemoClasses);
  data.frames = task.num_frames() > 0 ? task.num_frames() : kFakeFrames;
  return data;
}

std::optional<Vocabulary> given_vocabulary(const Config& config, const std::string& name) {
  const TaskConfig& task = config.task();
  const auto read = [](const fs::path& file) {
    return Vocabulary::parse(read_text_file(file, kMaxTextBytes), file.string());
  };
  if (name == kWordsFile && !task.vocab_file().empty()) return read(task.vocab_file());
  const fs::path run = config.trainer().model_dir();
  const bool resumes = !checkpoints_in(run).empty() && fs::exists(RunFolder{run}.latest_export() / name);
  if (resumes && (task.init_checkpoint().empty() || reads_training_data(config.trainer())))
    return read(RunFolder{run}.latest_export() / name);
  if (task.init_checkpoint().empty()) return std::nullopt;
  const fs::path given = fs::absolute(task.init_checkpoint());
  const fs::path folder = fs::is_directory(given) ? given : given.parent_path();
  std::vector<fs::path> places = weight_folders(folder);
  if (fs::exists(folder / kManifestFile)) places.push_back(RunFolder{folder / ".." / ".."}.latest_export());
  for (const fs::path& place : places) {
    if (fs::exists(place / name)) return read(place / name);
  }
  return std::nullopt;
}

}  // namespace lockstep
