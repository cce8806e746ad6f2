#pragma once

#include <deque>

#include "worker/rank/requests.h"
#include "worker/step/eager_step.h"

namespace lockstep {

struct Fault {
  StepStatus::Fault kind = StepStatus::Fault::kNone;
  int blamed_rank = 0;
};

struct StepResult {
  StepRecord record;
  std::vector<Fault> faults;  // indexed by member
  ControlFlags flags;         // A flag is set if any rank has set it.
  bool unlabelled = false;    // A step without labels has changed nothing.
};

// A Stepper launches a task's steps on the device and collects their statuses later, so that the host can
// stay ahead. Where the device allows, it captures a full step once as a CUDA graph and then replays it.
class Stepper {
 public:
  Stepper(const Rank& rank, StepSettings settings, Task& task);

  // `record` comes back from retire(), with the losses.
  void launch(std::span<const DeviceBatch> slices, const StepRecord& record, ControlFlags flags);
  // Recovers from a lost rank: only the steps that were applied stay in flight, and the state is as they left
  // it. Returns false if an update may be half applied.
  bool undo_unfinished_steps();
  // Waits for the oldest step in flight. If the wait throws, the step stays in flight.
  StepResult retire();
  // Call this before other work on the model. If memory is short, it drops the CUDA graph until the next full
  // step. Memory always counts as short for work that `may_outgrow_a_step`.
  void make_room(bool may_outgrow_a_step = false);

  std::size_t in_flight() const { return in_flight_.size(); }
  std::size_t capacity() const { return ring_.size(); }

 private:
  // A PendingStep is a step in flight, with the host memory where its statuses arrive.
  struct PendingStep {
    at::Tensor statuses;
    std::unique_ptr<Event> arrived;
    StepRecord record;

    // Returns the statuses by learner, and within that by member.
    std::span<const StepStatus> arrived_statuses() const;
    bool was_aborted() const;
  };

  void run(std::span<const DeviceBatch> slices);
  void send_step_values(const StepRecord& record, ControlFlags flags);
  std::int64_t updates_begun() const;
  bool fits_graph(const DeviceBatch& batch) const;
  void drop_graph();
  void try_to_capture(const DeviceBatch& batch);

  Rank rank_;
  const StepSettings settings_;
  Task& task_;
  std::vector<Learner*> learners_;
  at::Tensor control_;
  ControlFlags sent_;
  std::vector<PendingStep> ring_;
  std::deque<PendingStep*> in_flight_;
  std::size_t launched_ = 0;
  std::int64_t step_ = 0;  // This step is being launched.
  std::int64_t updates_launched_;
  std::int64_t full_steps_ = 0;
  std::int64_t misses_in_a_row_ = 0;  // This counts full steps that did not fit the CUDA graph.
  bool forms_may_differ_;             // Full batches that could be replayed may differ in their form.
  Device::CapturedGraph graph_;
  DeviceBatch::Form captured_form_ = DeviceBatch::Form::kUsual;
  bool low_memory_ = false;  // On some rank, eager work does not fit beside the CUDA graph.
};

}  // namespace lockstep
