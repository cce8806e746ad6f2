#include "worker/tasks/settings.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>

#include "base/names.h"
#include "base/text.h"
#include "proto/layers.h"
#include "proto/members.h"
#include "worker/device/cuda.h"
#include "worker/tasks/sources.h"

namespace lockstep {
namespace {

constexpr double kFirstDynamicScale = 65536;
// These are the fixed costs of a forward and backward pass, in tokens, for reading the weights and adding up
// their gradients. The GPU's is an estimate, from the time to launch a transformer's kernels.
constexpr std::int64_t kCpuLaunchOverhead = 64;
constexpr std::int64_t kGpuLaunchOverhead = 4096;

std::vector<std::string> patterns_in(const google::protobuf::RepeatedPtrField<std::string>& list) {
  return {list.begin(), list.end()};
}

fs::path cache_folder(const TaskConfig& task) {
  if (!task.cache_dir().empty()) return task.cache_dir();
  const fs::path home = environment_value("HOME").value_or(".");
  fs::path usual =
      fs::path(environment_value("XDG_CACHE_HOME").value_or(home / ".cache")) / "lockstep" / "data";
  if (can_write_in(usual)) return usual;
  const fs::path temporary = private_temporary_folder("lockstep");
  return temporary.empty() ? usual : temporary;
}

ImageShape image_shape(const TaskConfig& task) {
  const auto side = static_cast<int>(task.image_size());
  return {side, side, static_cast<int>(task.channels())};
}

int resize_side(const TaskConfig& task) {
  return static_cast<int>(std::max(task.resize_size(), task.image_size()));
}

Augmentation augmentation_of(const Config& config) {
  const TaskConfig& task = config.task();
  Augmentation augmentation{config.trainer().seed(), static_cast<int>(task.crop_padding()), task.flip()};
  if (task.random_resized_crop())
    augmentation.random_crop = {{task.crop_scale(0), task.crop_scale(1)},
                                {task.crop_ratio(0), task.crop_ratio(1)}};
  augmentation.photometric = {.trivial_augment = task.trivial_augment(), .erasing = task.random_erasing()};
  for (int i = 0; i < std::max(task.color_jitter_size(), task.color_jitter_size() == 1 ? 3 : 0); ++i)
    augmentation.photometric.color_jitter.at(i) = member_value(task.color_jitter(), i);
  for (int channel = 0; channel < 3; ++channel)
    augmentation.photometric.fill.at(channel) = static_cast<std::uint8_t>(
        std::clamp(std::round(255 * task.mean(channel % task.mean_size())), 0.0, 255.0));
  return augmentation;
}

ModelHints model_hints(const Signature* model) {
  if (model == nullptr) return {};
  ModelHints hints;
  if (model->prediction) hints.outputs = model->prediction->shape.empty() ? 1 : model->prediction->shape[0];
  const IoSpec& last = model->inputs.back();
  if (!model->returns_loss || model->inputs.size() < 2) return hints;
  hints.real_target = is_floating(last.type);
  hints.target_size = c10::multiply_integers(last.shape);
  return hints;
}

std::optional<Classes> classes_of_evaluated_run(const Context& context) {
  if (context.resume == nullptr || !context.resume->evaluated) return std::nullopt;
  const ResumeInfo& run = *context.resume;
  return Classes{std::max({run.classes, std::ssize(run.class_names), context.config.task().num_classes()}),
                 run.class_names, run.multi_label};
}

// Returns the shape of the target that an imported model's loss takes, or else of its prediction.
Shape target_shape(const Signature* model) {
  if (model != nullptr && model->returns_loss) return model->inputs.back().shape;
  return model != nullptr && model->prediction ? model->prediction->shape : Shape();
}

// Returns 0, which turns length balancing off, if it could matter which samples share a forward pass.
std::int64_t launch_overhead(const Context& context) {
  if (!context.config.task().group_by_length() || context.config.runtime().sync_batchnorm() ||
      context.imported == nullptr || context.signature()->may_couple_samples)
    return 0;
  const auto is_batch_norm = [](const Node& node) { return node.op.find("batch_norm") != std::string::npos; };
  if (std::ranges::any_of(context.imported->training.nodes, is_batch_norm)) return 0;
  return context.rank.device.is_gpu() ? kGpuLaunchOverhead : kCpuLaunchOverhead;
}

std::optional<inductor::Settings> inductor_settings(const Context& context) {
  constexpr int kMostCompilers = 8;  // Each compiler may take 1 GB, on a GPU too.
  if (!context.config.runtime().compile()) return std::nullopt;
  return inductor::Settings{
      .python = context.config.task().python(),
      .cache = fs::absolute(cache_folder(context.config.task())) / "compiled",
      .gpu =
          context.rank.device.is_gpu() ? survey_gpus().gpus.at(context.rank.device.where().index()).name : "",
      .processes = std::clamp(context.rank.cores, 1, kMostCompilers),
      .timeout = Seconds(context.config.runtime().io_timeout()),
      .while_waiting = [&activity = context.rank.activity] { activity.heartbeat().beat(); },
  };
}

// Generated code and vmap keep state between calls, and so serve one thread.
int slices_at_once(const Context& context, bool vmapped) {
  if (context.virtual_ranks() == 0) return 0;
  if (context.rank.device.is_gpu() || context.config.runtime().compile() || vmapped) return 1;
  return static_cast<int>(std::min<std::size_t>(at::get_num_interop_threads(), context.slices().local.size));
}

LossScale first_loss_scale(const RuntimeConfig& runtime) {
  if (runtime.mixed_precision_dtype() != "float16") return {1, 0, LossScale::Mode::kOff};
  if (const auto fixed = parse_number<double>(runtime.loss_scale()))
    return {*fixed, 0, LossScale::Mode::kFixed};
  return {kFirstDynamicScale, 0, LossScale::Mode::kDynamic};
}

std::vector<double> by_member(const google::protobuf::RepeatedField<double>& values, int members) {
  return values.size() == 1 ? std::vector(members, values[0]) : std::vector(values.begin(), values.end());
}

// Adds the named optimizer, and the one that takes the parameters which it leaves.
void add_rule(const Context& context, const std::string& name, std::map<std::string, RuleSettings>& rules) {
  if (rules.contains(name)) return;
  const TrainerConfig& trainer = context.config.trainer();
  const OptimizerEntry& entry = find_named(context.registry.optimizers, "optimizer", name);
  const UpdateRule first = entry.make(trainer, 0);
  if (std::ssize(first.state) != state_count(first.kernel)) {
    throw failure("the optimizer '{}' names {} of its kernel's {} state tensors", entry.name,
                  first.state.size(), state_count(first.kernel));
  }
  if (leaves_directions(first.kernel) != (entry.make_per_tensor_update != nullptr))
    throw failure(
        "the optimizer '{}' needs a per-tensor update if, and only if, its kernel leaves directions",
        entry.name);
  RuleSettings& rule = rules[name] = {first.kernel, first.state, {}, {}, entry.for_the_rest};
  if (entry.make_per_tensor_update)
    rule.make_per_tensor_update = std::bind_front(entry.make_per_tensor_update, std::cref(context.config));
  for (int member = 0, members = member_count(context.config); member < members; ++member) {
    Hyper& hyper = rule.hypers.emplace_back(entry.make(trainer, member).hyper);
    hyper.weight_decay = member_value(trainer.weight_decay(), member);
    hyper.clip_norm = member_value(trainer.clip_norm(), member);
    hyper.loss_upper_bound = trainer.loss_upper_bound();
  }
  if (!entry.for_the_rest.empty()) add_rule(context, entry.for_the_rest, rules);
}

OptimizerSettings optimizer_settings(const Context& context) {
  const TrainerConfig& trainer = context.config.trainer();
  const int members = member_count(context.config);
  OptimizerSettings settings{.optimizer = trainer.optimizer(),
                             .layer_decay = by_member(trainer.layer_decay(), members),
                             .no_decay = patterns_in(trainer.no_decay()),
                             .first_loss_scale = first_loss_scale(context.config.runtime())};
  add_rule(context, trainer.optimizer(), settings.rules);
  for (const ParamGroup& group : trainer.param_groups()) {
    settings.groups.push_back(
        {patterns_in(group.match()),
         group.lr_scale().empty() ? std::vector(members, 1.0) : by_member(group.lr_scale(), members),
         by_member(group.weight_decay().empty() ? trainer.weight_decay() : group.weight_decay(), members),
         group.optimizer()});
    if (!group.optimizer().empty()) add_rule(context, group.optimizer(), settings.rules);
  }
  return settings;
}

}  // namespace

SourceSettings source_settings(const Context& context, Split split, TargetUse use) {
  const TaskConfig& task = context.config.task();
  std::vector<std::string> added;
  std::ranges::transform(context.registry.datasets, std::back_inserter(added), &Registry::DatasetEntry::name);
  return {
      .dataset = task.dataset(),
      .added_datasets = added,
      .files = {data_path(task),
                split,
                task.num_classes(),
                use,
                {task.exif_orientation(), task.cache() ? resize_side(task) : 0, cache_folder(task)},
                context.read_options(),
                model_hints(context.signature()),
                classes_of_evaluated_run(context)},
      .path_given = !task.datadir().empty(),
      .download = task.download(),
      .download_url = task.download_url(),
      .fake = task.fake_data(),
      .generated = {split, use, generated_count(task, split), image_shape(task), task.num_classes(),
                    context.signature()},
      .frames = task.num_frames(),
      .on_progress = [&activity = context.rank.activity] { activity.heartbeat().beat(); },
  };
}

ImageSettings image_settings(const Context& context) {
  const TaskConfig& task = context.config.task();
  const std::string& on_device = context.config.runtime().device_data();
  return {
      .shape = image_shape(task),
      .resize_side = resize_side(task),
      .mean = {task.mean().begin(), task.mean().end()},
      .stddev = {task.stddev().begin(), task.stddev().end()},
      .dtype = context.weight_type(),
      .augmentation = task.augment() ? augmentation_of(context.config) : Augmentation(),
      .keep_on_device = on_device == "auto" ? std::nullopt : std::optional(on_device == "true"),
      .target_shape = target_shape(context.signature()),
  };
}

DataProcesses::Options data_process_settings(const Context& context) {
  constexpr int kMostUnaskedProcesses = 8;
  const RuntimeConfig& runtime = context.config.runtime();
  const auto asked = static_cast<int>(runtime.num_workers());
  return {.python = context.config.task().python(),
          .source = context.config.task().data_source(),
          .workers = std::max(1, asked >= 0 ? asked : std::min(context.rank.cores, kMostUnaskedProcesses)),
          // A sample times out before the watchdog does, which could only name the rank.
          .sample_timeout = Seconds(0.75 * runtime.collective_timeout()),
          .other_timeout = Seconds(runtime.io_timeout())};
}

std::optional<MixingSettings> mixing_settings(const Context& context) {
  const TaskConfig& task = context.config.task();
  if (std::ranges::max(task.mixup()) + std::ranges::max(task.cutmix()) == 0 ||
      !context.mode().reads_training_data)
    return std::nullopt;
  MixingSettings settings{context.config.trainer().seed()};
  for (int member = 0, members = member_count(context.config); member < members; ++member)
    settings.alphas.push_back({member_value(task.mixup(), member), member_value(task.cutmix(), member)});
  return settings;
}

FeederSettings feeder_settings(const Context& context) {
  const RuntimeConfig& runtime = context.config.runtime();
  return {
      .threads = static_cast<int>(runtime.num_workers()),
      .prefetch_batches = static_cast<int>(runtime.prefetch_batches()),
      .skip_bad_files = context.config.task().skip_bad_files(),
      .launch_overhead = launch_overhead(context),
  };
}

FeederSettings training_feeder_settings(const Context& context) {
  const RuntimeConfig& runtime = context.config.runtime();
  FeederSettings settings = feeder_settings(context);
  settings.micro_batches = step_settings(context).batches;
  settings.virtual_ranks = context.virtual_ranks();
  // In float32, the native CPU attention kernel skips what a mask hides, so dropping the mask gains nothing.
  settings.drops_right_padding =
      context.signature() != nullptr && context.signature()->ignores_right_padding && runtime.own_kernels() &&
      (context.rank.device.can_capture() || runtime.compile() || runtime.mixed_precision_dtype() != "none");
  return settings;
}

// A preset's batch_size may be far above what a rank takes of the global batch.
std::int64_t evaluation_rows(const Context& context) {
  const TrainerConfig& trainer = context.config.trainer();
  if (trainer.eval_batch_size() > 0) return trainer.eval_batch_size();
  if (trainer.global_batch_size() == 0 || context.mode().predicts) return trainer.batch_size();
  return std::min(trainer.batch_size(), step_settings(context).batches.most_rows());
}

GraphLearnerSetup learner_setup(const Context& context) {
  using enum BucketSettings::Sharding;
  const RuntimeConfig& runtime = context.config.runtime();
  const bool is_gpu = context.rank.device.is_gpu();
  const int members = member_count(context.config);
  // One model already fills a core, and one member's activations fit its cache better than all members' do.
  // Generated code takes one member at a time.
  const bool vmapped =
      members > 1 && (runtime.fusion() == "auto" ? is_gpu && !runtime.compile() : runtime.fusion() == "on");
  const std::string& shard = runtime.shard_update();
  const LearnerSetup learner{
      .rank = context.rank,
      .store = {.members = members,
                .vmapped = vmapped,
                .dtype = context.weight_type(),
                .channels_last = runtime.channels_last(),
                .freeze = patterns_in(context.config.task().freeze()),
                .slices_at_once = slices_at_once(context, vmapped),
                .trains = context.mode().reads_training_data},
      .buckets = {.bucket_mb = runtime.bucket_mb(),
                  .sharding = shard == "auto" ? kAuto
                              : shard == "on" ? kOn
                                              : kOff,
                  .virtual_ranks = context.virtual_ranks()},
      .overlaps_backward = !runtime.sync_batchnorm(),
      .optimizer = optimizer_settings(context),
      .average = {context.config.trainer().ema_decay(), context.config.trainer().ema_warmup()},
  };
  const GraphSettings graph{
      .sync_batch_norm = runtime.sync_batchnorm(),
      .native_kernels = runtime.own_kernels(),
      .mixed_precision = runtime.mixed_precision_dtype() != "none",
      .deterministic = runtime.deterministic() || (context.virtual_ranks() > 0 && is_gpu),
      .print_graphs = runtime.print_graphs(),
      .unfused = patterns_in(runtime.unfused()),
      .recompute = patterns_in(runtime.recompute()),
      .compile = inductor_settings(context),
  };
  return {learner, graph};
}

StepSettings step_settings(const Context& context) {
  const TrainerConfig& trainer = context.config.trainer();
  const RuntimeConfig& runtime = context.config.runtime();
  return {
      .batches = {trainer.global_batch_size(), trainer.accumulation_steps(), context.slices().count},
      .seed = trainer.seed(),
      .mixed_precision = runtime.mixed_precision_dtype(),
      .sync_batch_norm = runtime.sync_batchnorm(),
      .steps_in_flight = runtime.steps_in_flight(),
      .cuda_graphs = runtime.cuda_graphs(),
      .virtual_ranks = context.virtual_ranks(),
  };
}

}  // namespace lockstep
