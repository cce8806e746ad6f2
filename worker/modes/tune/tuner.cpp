#include "worker/modes/tune/tuner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "base/checksum.h"
#include "base/json.h"
#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/run_folder.h"
#include "proto/members.h"
#include "proto/search_space.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/checkpoint/writer.h"
#include "worker/train/agreement.h"
#include "worker/train/conclusion.h"
#include "worker/train/dry_run.h"
#include "worker/train/evaluation.h"
#include "worker/train/folder_lock.h"

namespace lockstep {
namespace {

constexpr std::int64_t kUsualArrayLimit = 32;
// The rest of the memory is for what the estimate misses: workspaces, the data, and fragmentation.
constexpr double kUsableMemory = 0.5;
// This counts the weights, two gradients, three optimizer states, an average, and a checkpoint's copies.
constexpr std::int64_t kCopiesOfTheWeights = 12;
constexpr std::int64_t kOnlyAtTheEnd = std::numeric_limits<std::int64_t>::max();

std::string describe(const Trial& trial) {
  std::vector<std::string> parts;
  for (const Assignment& assignment : trial.settings)
    parts.push_back(fmt::format("--{} {}", assignment.setting->flag(), fmt::join(assignment.words, ",")));
  return fmt::format("{}", fmt::join(parts, " "));
}

// Returns a checksum of all that decides which trial trains where, and for how long.
std::string fingerprint_of(const std::vector<Bracket>& brackets,
                           const std::vector<std::vector<Trial>>& drawn) {
  Checksum checksum;
  for (const Bracket& bracket : brackets) checksum.add(bytes_of(std::span(bracket)));
  for (const Trial& trial : std::views::join(drawn)) checksum.add(describe(trial));
  return checksum.hex();
}

void check_search(const Configuration& configuration) {
  const TrainerConfig& trainer = configuration.values.trainer();
  configuration.require(!trainer.search_space().empty(), "mode", "tune needs a --search_space");
  configuration.require(trainer.train_steps() == 0, "train_steps",
                        "a search counts epochs; see --num_epochs");
}

}  // namespace

Registry::ModeEntry tune_mode() {
  return {{"tune", "a search over the --search_space",
           "search_space search max_array_size target_accuracy early_stopping_patience", check_search},
          make_mode<Tuner>};
}

ExitCode Tuner::run() {
  together(job_.rank.host, [this] { draw_trials(); });
  check_same_on_all_ranks(job_.rank.host,
                          "a search space with checksum " + fingerprint_of(brackets_, drawn_));
  size_arrays();
  on_first_rank(job_.rank.host, [&] {
    write_atomically(folder_.params(), to_yaml(configuration_.values));
    job_.publish();
  });
  if (configuration_.values.task().validation_fraction() == 0)
    log::info("trials are ranked on the evaluation split; --validation_fraction keeps that unseen");

  for (std::size_t b = 0; b < brackets_.size(); ++b) {
    std::vector<Trial> trials = drawn_[b];
    for (std::size_t r = 0; r < brackets_[b].size(); ++r) {
      const auto [count, epochs] = brackets_[b][r];
      if (r > 0) std::erase_if(trials, [](const Trial& trial) { return !trial.result.has_score(); });
      std::ranges::stable_sort(trials, &Trial::beats);
      trials.resize(std::min(std::ssize(trials), count));
      log::info("bracket {}, round {}: {} to {}", b, r, count_of(std::ssize(trials), "trial"),
                count_of(epochs, "epoch"));
      if (!run_round(trials, fmt::format("bracket-{}-round-{}", b, r), epochs)) return ExitCode::kStopped;
    }
  }
  return conclude();
}

void Tuner::draw_trials() {
  const TrainerConfig& config = configuration_.values.trainer();
  const SearchSpace space(config.search_space(), configuration_.choices);
  brackets_ = plan_search(config);
  std::int64_t id = 0;
  for (const Bracket& bracket : brackets_) {
    for (Trial& trial : drawn_.emplace_back(bracket[0].trials)) {
      trial = {id, space.draw(Random(Purpose::kSearch, {config.seed(), id}))};
      configure(configuration_, {&trial, 1});  // A bad trial is refused now, and not hours into the search.
      ++id;
    }
  }
}

// The sizes are stored, since the search may go on with other memory, and its arrays must stay what they are.
void Tuner::size_arrays() {
  const fs::path file = folder_.search();
  const std::string fingerprint = fingerprint_of(brackets_, drawn_);
  std::string text;
  on_first_rank(job_.rank.host, [&] {
    if (fs::exists(folder_.checkpoints()))
      throw bad_input("{} holds a training run; choose a new --model_dir", folder_.root.string());
    folder_lock_ = lock_run_folder(folder_.root);
    text = try_read_file(file).value_or("");
  });
  text = broadcast_text(job_.rank.host, text);
  if (!text.empty()) {
    auto stored = parse_json_or_null(text);
    if (!stored.is_object() || stored["fingerprint"] != fingerprint) {
      throw AgreedError(
          ExitCode::kBadInput,
          fmt::format("{} holds a search with another space, seed or budget; choose a new --model_dir",
                      folder_.root.string()));
    }
    stored["array_sizes"].get_to(array_sizes_);
    return;
  }

  const std::int64_t asked = configuration_.values.trainer().max_array_size();
  const double memory = kUsableMemory * static_cast<double>(job_.rank.device.memory_bytes()) /
                        (job_.rank.device.is_gpu() ? 1 : job_.ranks_on_host);
  for (const Trial& trial : std::views::join(drawn_)) {
    if (array_sizes_.contains(trial.group())) continue;
    const auto most = static_cast<std::int64_t>(memory / static_cast<double>(bytes_per_member(trial)));
    std::int64_t size = kUsualArrayLimit;
    for (const std::string& fits : gather_texts(job_.rank.host, std::to_string(most)))
      size = std::min<std::int64_t>(size, std::stoll(fits));
    array_sizes_[trial.group()] = asked > 0 ? asked : std::max<std::int64_t>(size, 1);
  }
  on_first_rank(job_.rank.host, [&] {
    write_atomically(
        file, nlohmann::json{{"fingerprint", fingerprint}, {"array_sizes", array_sizes_}}.dump(2) + "\n");
  });
}

// Estimates the device memory that one more member would take.
std::int64_t Tuner::bytes_per_member(const Trial& trial) {
  Configuration solo = configure(configuration_, {&trial, 1});
  together(job_.rank.host, [&] { resolve_batches(solo, std::nullopt, job_.rank.host.size()); });
  probed_ = open_run(solo, job_);
  probed_->load(std::nullopt);
  // The activations count twice, for their gradients. Members that run in turn reuse that memory, but
  // counting it keeps a search's arrays the same with and without fusion.
  std::int64_t bytes = 2 * profile_one_sample(*probed_).activation_bytes * solo.values.trainer().batch_size();
  for (const Learner* learner : probed_->task().learners()) {
    for (const at::Tensor& buffer : learner->flat_buffers())
      bytes += kCopiesOfTheWeights * static_cast<std::int64_t>(buffer.nbytes());
  }
  probed_.reset();
  return bytes;
}

bool Tuner::run_round(std::vector<Trial>& trials, const std::string& name, std::int64_t epochs) {
  std::ranges::sort(trials, {}, [](const Trial& trial) { return std::pair(trial.group(), trial.id); });
  int arrays = 0;
  for (std::span<Trial> rest(trials); !rest.empty();) {
    const std::string group = rest[0].group();
    const std::int64_t count = std::ranges::count(rest, group, &Trial::group);
    const std::int64_t size =
        divide_up(count, divide_up(count, std::max<std::int64_t>(1, array_sizes_.at(group))));
    if (!run_array(rest.first(size), folder_.arrays() / fmt::format("{}-{}", name, arrays++), epochs))
      return false;
    rest = rest.subspan(size);
  }
  return true;
}

bool Tuner::run_array(std::span<Trial> trials, const fs::path& folder, std::int64_t epochs) {
  Configuration array = configure(configuration_, trials);
  TrainerConfig& trainer = *array.values.mutable_trainer();
  trainer.set_model_dir(folder.string());
  trainer.set_num_epochs(epochs);
  trainer.set_target_accuracy(0);
  const bool needs_each =
      find_named(job_.registry.schedules, "schedule", trainer.lr_scheduler_type()).observe != nullptr;
  if (trainer.validation_interval() == 0 && !needs_each) trainer.set_validation_interval(kOnlyAtTheEnd);
  if (!array.given("max_to_keep")) trainer.set_max_to_keep(2);
  if (trials[0].epochs > 0) {
    on_first_rank(job_.rank.host, [&] { gather_checkpoint(folder, trials); });
    // The gathered checkpoint lists the values of another array's members.
    for (const char* name : {"clip_norm", "decay_steps"}) trainer.add_allow_change(name);
    for (const Assignment& assignment : trials[0].settings) {
      if (assignment.setting->about().per_member()) trainer.add_allow_change(assignment.setting->flag());
    }
  }

  Training& training = training_.emplace(job_);
  bool all_diverged = false;
  try {
    const Training::Options options{.is_part = true,
                                    .schedule_epochs = configuration_.values.trainer().num_epochs()};
    const ExitCode ending = training.run(array, options);
    if (ending == ExitCode::kStopped) return false;
  } catch (const AgreedError& error) {
    if (error.code() != ExitCode::kDiverged) throw;
    log::info("{}", error.what());
    all_diverged = true;
  }
  if (!all_diverged) monitored_metric_ = monitored_metric_name(training.state());
  for (int member = 0; Trial& trial : trials) {
    trial = {trial.id,
             trial.settings,
             folder,
             member,
             static_cast<int>(trials.size()),
             epochs,
             all_diverged ? RunState::Member() : training.state().members(member)};
    history_.push_back(trial);
    ++member;
  }
  on_first_rank(job_.rank.host,
                [this] { write_atomically(folder_.root / "history.csv", history_table(history_)); });
  return true;
}

ExitCode Tuner::conclude() const {
  const Trial& best = *std::ranges::min_element(history_, &Trial::beats);
  if (!best.result.has_score())
    throw AgreedError(ExitCode::kDiverged, "every trial has diverged; lower the rates in the --search_space");
  const fs::path folder = folder_.root / "best";
  on_first_rank(job_.rank.host, [&] {
    Config config = configure(configuration_, {&best, 1}).values;
    config.mutable_trainer()->set_num_epochs(best.epochs);
    config.mutable_trainer()->set_model_dir((folder / "again").string());
    // The global batch and decay_steps come from the array, since the rank count and the search decided them.
    Config used = read_config(RunFolder{best.folder}.params());
    find_setting("global_batch_size").copy(used, config);
    if (follows_run_length(config.trainer(), job_.registry)) find_setting("decay_steps").copy(used, config);

    make_folder(folder);
    write_atomically(RunFolder{folder}.params(), to_yaml(config));
    const nlohmann::ordered_json origin{{"array", best.folder.filename().string()}, {"member", best.member}};
    write_atomically(folder / "info.json", dump_json(origin) + "\n");
    WholeWeights::of(RunFolder{best.folder}.latest_export() /
                     member_file(kModelFile, best.member, best.members))
        .write(folder / kModelFile);
    copy_assets(RunFolder{best.folder}.latest_export(), folder);
    used.mutable_trainer()->set_model_dir(best.folder.string());
    write_result(folder_, used, best.member);
  });
  const auto& metrics = best.result.metrics();
  const std::string& metric = monitored_metric_;
  log::info("the best is trial {} after {}, with {} {:#.4g}: {}; its settings and weights are in {}", best.id,
            count_of(best.epochs, "epoch"), metric,
            metrics.contains(metric) ? metrics.at(metric) : best.result.score(), describe(best),
            folder.string());
  return judge_accuracy(job_.rank.host, metrics.contains("accuracy") ? metrics.at("accuracy") : 0,
                        configuration_.values.trainer().target_accuracy());
}

}  // namespace lockstep
