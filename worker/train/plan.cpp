#include "worker/train/plan.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "proto/members.h"

namespace lockstep {
namespace {

constexpr std::int64_t kMaxGlobalBatch = std::int64_t{1} << 30;

bool change_is_allowed(const Config& config, const Setting& setting) {
  return std::ranges::any_of(config.trainer().allow_change(), [&](const std::string& name) {
    return name != "data" && &find_setting(name) == &setting;
  });
}

}  // namespace

Config stored_config(const Manifest& stored) {
  return from_texts({stored.settings().begin(), stored.settings().end()});
}

Manifest make_manifest(const Config& config, const RunState& state, int ranks,
                       const std::string& data_fingerprint) {
  Manifest manifest;
  *manifest.mutable_state() = state;
  manifest.set_ranks(ranks);
  manifest.set_data_fingerprint(data_fingerprint);
  const auto texts = to_texts(config);
  manifest.mutable_settings()->insert(texts.begin(), texts.end());
  return manifest;
}

void resolve_batches(Configuration& configuration, const std::optional<Manifest>& stored, int ranks) {
  TrainerConfig& config = *configuration.values.mutable_trainer();
  const TrainerConfig before = stored ? stored_config(*stored).trainer() : TrainerConfig();
  const bool chosen = config.global_batch_size() > 0;
  if (!chosen) {
    const double first = static_cast<double>(config.batch_size() * config.accumulation_steps()) * ranks;
    if (!stored && first > kMaxGlobalBatch)
      throw bad_input("a global batch of {} is over the limit of {}", first, kMaxGlobalBatch);
    config.set_global_batch_size(stored ? before.global_batch_size() : static_cast<std::int64_t>(first));
  }
  if (config.lr().empty()) {
    config.add_lr(stored ? before.lr(0)
                         : config.lr_per_sample() * static_cast<double>(config.global_batch_size()));
  }

  const std::int64_t slice = divide_up(config.global_batch_size(), ranks);
  const std::int64_t least_passes = chosen ? config.accumulation_steps() : 1;
  // A preset's batch_size is no reason to accumulate. What the first start needed stays the cap, so that
  // going on with fewer ranks takes no more memory.
  if (chosen && !configuration.given("batch_size")) {
    config.set_batch_size(
        std::max(config.batch_size(), stored ? before.batch_size() : divide_up(slice, least_passes)));
  }
  config.set_accumulation_steps(std::max(least_passes, divide_up(slice, config.batch_size())));
}

void refuse_changes(const Config& config, const std::string& model_fingerprint, const Manifest& stored,
                    About::Role role) {
  Config before = stored_config(stored);
  // A search gathers checkpoints whose settings are still those of a larger array.
  const int members = stored.files_size() / 2;
  if (members != member_count(config)) {
    throw bad_input(
        "{} holds another run: it has {}, not {}; give the same lists, or choose a new --model_dir",
        config.trainer().model_dir(), count_of(members, "member"), member_count(config));
  }
  if (!model_fingerprint.empty() && !stored.model_fingerprint().empty())
    before.mutable_task()->set_model(model_fingerprint == stored.model_fingerprint()
                                         ? config.task().model()
                                         : "another graph, from " + before.task().model());
  std::vector<std::string> names;
  std::vector<std::string> changes;
  for (const Setting& setting : all_settings()) {
    if (setting.about().role() < role || setting.text(config) == setting.text(before) ||
        change_is_allowed(config, setting))
      continue;
    names.push_back(setting.flag());
    changes.push_back(
        fmt::format("{} is {} but was {}", setting.flag(), setting.text(config), setting.text(before)));
  }
  if (names.empty()) return;
  throw bad_input("{} holds another run: {}; choose a new --model_dir, or pass --allow_change {}",
                  config.trainer().model_dir(), fmt::join(changes, ", "), fmt::join(names, ","));
}

void refuse_other_data(const Config& config, const Manifest& stored, const std::string& fingerprint) {
  if (fingerprint == stored.data_fingerprint() ||
      std::ranges::count(config.trainer().allow_change(), "data") > 0)
    return;
  throw bad_input(
      "{} holds another run: the training data set is {} but was {}; choose a new --model_dir, or pass "
      "--allow_change data",
      config.trainer().model_dir(), fingerprint, stored.data_fingerprint());
}

std::int64_t micro_batches(const TrainerConfig& config, int ranks, std::int64_t global_size) {
  const std::int64_t largest =
      divide_up(divide_up(config.global_batch_size(), ranks), config.accumulation_steps());
  return divide_up(divide_up(global_size, ranks), largest);
}

bool has_single_sample_pass(const TrainerConfig& config, const SampleOrder& order, Cursor start, int ranks,
                            bool pooled) {
  const auto last_batch_from = [&](Cursor cursor) {
    return order.batch_size({0, cursor.position + ((order.steps_left(cursor) - 1) * order.global_batch)});
  };
  for (const std::int64_t size : {order.batch_size({}), last_batch_from({}), last_batch_from(start)}) {
    const std::int64_t passes = micro_batches(config, ranks, size);
    for (std::int64_t pass = 0; pass < passes; ++pass) {
      std::int64_t total = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const std::int64_t samples = share_of(share_of(size, ranks, rank).size, passes, pass).size;
        if (samples == 1 && !pooled) return true;
        total += samples;
      }
      if (total == 1) return true;
    }
  }
  return false;
}

std::int64_t last_step(const TrainerConfig& config, const SampleOrder& order, const RunState& state) {
  if (config.train_steps() > 0) return config.train_steps();
  if (state.epoch() >= config.num_epochs()) return state.step();
  return state.step() + order.steps_left(cursor_of(state)) +
         ((config.num_epochs() - state.epoch() - 1) * order.steps_per_epoch());
}

}  // namespace lockstep
