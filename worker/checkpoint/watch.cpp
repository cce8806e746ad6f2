#include "worker/checkpoint/watch.h"

#include <thread>

#include "base/log.h"
#include "collectives/exchange.h"

namespace lockstep {
namespace {

constexpr Seconds kPollInterval{0.1};

// Broadcasts the manifest that rank 0 has found.
std::optional<Checkpoint> announced(Communicator& host, std::optional<Checkpoint> found) {
  const std::string text = broadcast_text(host, found ? seal_manifest(found->manifest) : "");
  if (found || text.empty()) return found;
  return Checkpoint{.manifest = open_manifest(text)};
}

}  // namespace

std::optional<Checkpoint> find_checkpoint(const Rank& rank, const RunFolder& folder) {
  rank.activity.enter(Phase::kCheckpoint);
  std::optional<Checkpoint> found;
  on_first_rank(rank.host, [&] { found = CheckpointStore(folder.root).newest(); });
  return announced(rank.host, std::move(found));
}

CheckpointWatch::CheckpointWatch(const Rank& rank, const Requests& requests, fs::path run_folder,
                                 std::int64_t after, Seconds timeout)
    : rank_(rank), requests_(requests), folder_(std::move(run_folder)), after_(after), timeout_(timeout) {}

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
  Communicator& host = rank_.host;
  for (const auto began = Clock::now();; std::this_thread::sleep_for(kPollInterval)) {
    rank_.activity.enter(Phase::kCheckpoint);
    stopped_ = any_rank(host, requests_.stop_wanted());
    if (stopped_) {
      log::info("stopped on request; the same command goes on");
      return std::nullopt;
    }
    std::optional<Checkpoint> found;
    bool over = false;
    on_first_rank(host, [&] {
      // The end is checked first, so that a last checkpoint which lands between the two calls is not missed.
      const bool ended = CheckpointStore(folder_).run_has_ended();
      found = look();
      over = !found && (ended || since(began) >= timeout_);
      if (over && ended) log::info("the run in {} has ended", folder_.string());
      if (over && !ended)
        log::warn("{} has had no new checkpoint for {:g} s; see --continuous_eval_timeout", folder_.string(),
                  timeout_.count());
    });
    if (any_rank(host, over)) return std::nullopt;
    if (auto checkpoint = announced(host, std::move(found))) return checkpoint;
  }
}

}  // namespace lockstep
