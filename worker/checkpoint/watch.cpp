#include "worker/checkpoint/watch.h"

#include <thread>

#include "base/log.h"
#include "collectives/exchange.h"

namespace lockstep {
namespace {

constexpr Seconds kPollInterval{0.1};

}  // namespace

CheckpointWatch::CheckpointWatch(const Context& context, const Requests& requests, fs::path run_folder,
                                 std::int64_t after)
    : context_(context), requests_(requests), folder_(std::move(run_folder)), after_(after) {}

std::optional<Checkpoint> CheckpointWatch::look() {
  const CheckpointStore store(folder_);
  for (const auto& [step, folder] : checkpoints_in(folder_)) {
    if (step <= after_) continue;
    after_ = step;
    try {
      return store.read(step);
    } catch (const Error& error) {
      log::warn("passing over step {}: {}", step,
                fs::exists(folder) ? error.what() : "it has been cleaned up");
    }
  }
  return std::nullopt;
}

std::optional<Checkpoint> CheckpointWatch::next() {
  Communicator& host = context_.host;
  const double timeout = context_.config.trainer().continuous_eval_timeout();
  for (const auto began = Clock::now();; std::this_thread::sleep_for(kPollInterval)) {
    context_.activity.enter(Phase::kCheckpoint);
    stopped_ = any_rank(host, requests_.stop_wanted());
    if (stopped_) {
      log::info("stopped on request; the same command goes on");
      return std::nullopt;
    }
    std::optional<Checkpoint> found;
    bool over = false;
    on_first_rank(host, [&] {
      // Asked first, so that a last checkpoint which lands in between is not missed.
      const bool ended = CheckpointStore(folder_).run_has_ended();
      found = look();
      over = !found && (ended || since(began).count() >= timeout);
      if (over && ended) log::info("the run in {} has ended", folder_.string());
      if (over && !ended)
        log::warn("{} has had no new checkpoint for {:g} s; see --continuous_eval_timeout", folder_.string(),
                  timeout);
    });
    if (any_rank(host, over)) return std::nullopt;
    const std::string text = broadcast_text(host, found ? seal_manifest(found->manifest) : "");
    if (!text.empty()) return found ? std::move(found) : Checkpoint{.manifest = open_manifest(text)};
  }
}

}  // namespace lockstep
