#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "base/heartbeat.h"

namespace lockstep {

enum class Phase : std::uint8_t {
  kStarting,
  kLoading,
  kForward,
  kBackward,
  kCollectives,
  kUpdate,
  kEvaluation,
  kCheckpoint
};
constexpr std::array<std::string_view, 8> kPhaseNames{"starting",    "loading", "forward",    "backward",
                                                      "collectives", "update",  "evaluation", "checkpoint"};

// An activity records what a rank is doing and where its time goes. The training thread writes it; any thread
// may read it.
class Activity {
 public:
  using PhaseSeconds = std::array<double, kPhaseNames.size()>;

  struct StepCost {
    std::int64_t samples;
    PhaseSeconds seconds;
  };

  struct Snapshot {
    Phase phase;
    Seconds time_in_phase;
    PhaseSeconds total;
    std::vector<StepCost> latest;  // oldest first
  };

  // A trace collects spans for as long as it lives.
  class Trace {
   public:
    Trace(Activity& activity, bool operators);
    Trace(const Trace&) = delete;
    Trace& operator=(const Trace&) = delete;
    ~Trace();

    // Returns Chrome trace events, separated by commas, in the lane of `rank`.
    std::string events(int rank) const;

   private:
    friend Activity;
    struct Span {
      std::string name;
      Clock::time_point begin;
      Clock::time_point end;
    };

    Activity& activity_;
    bool operators_;
    std::deque<Span> spans_;
  };

  Heartbeat& heartbeat() { return heartbeat_; }

  // Entering a phase ends the one before.
  void enter(Phase phase);
  void set_step(std::int64_t step) { step_ = step; }
  void finish_step(std::int64_t step, std::int64_t samples);
  void note_operator(std::string_view name, Clock::time_point begin);

  // A rank that runs Python calls this before any other thread reads its activity.
  void read_stack_with(std::function<std::string()> read) { read_stack_ = std::move(read); }

  // Returns where the training thread has stalled, or nothing if it has not or can't tell.
  std::string stack() const { return read_stack_ ? read_stack_() : ""; }
  std::int64_t step() const { return step_; }
  bool operators_wanted() const { return operator_traces_ > 0; }
  Snapshot snapshot(std::size_t steps) const;

 private:
  void close_span();
  void trace(std::string_view name, Clock::time_point begin, Clock::time_point end, bool is_operator);

  Heartbeat heartbeat_;
  std::function<std::string()> read_stack_;
  std::atomic<std::int64_t> step_{0};
  std::atomic<int> operator_traces_{0};

  mutable std::mutex mutex_;
  Phase phase_ = Phase::kStarting;
  Clock::time_point entered_ = Clock::now();
  PhaseSeconds total_{};
  PhaseSeconds this_step_{};
  std::deque<StepCost> latest_;
  std::list<Trace*> traces_;
};

}  // namespace lockstep
