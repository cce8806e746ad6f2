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
  std::vector<Fault> faults;  // per member
  ControlFlags flags;         // of any rank
  bool unlabelled = false;    // so nothing has changed
};

// Launches a task's steps on the device and collects their verdicts later, so that the host can stay ahead.
// Where the device can, a full step is recorded once and then replayed.
class Stepper {
 public:
  Stepper(const Rank& rank, StepSettings settings, Task& task);

  // `record` comes back from retire(), with the losses.
  void launch(std::span<const DeviceBatch> slices, const StepRecord& record, ControlFlags flags);
  // After a rank is lost: leaves in flight only the steps that were applied, and the state as they left it.
  // Returns false if an update may be half applied.
  bool undo_unfinished_steps();
  // Waits for the oldest step in flight. It stays in flight if that throws.
  StepResult retire();
  // Call before other work on the model. If memory is short, it drops the recording until the next full step.
  // Work that `may_outgrow_a_step` always counts as that.
  void make_room(bool may_outgrow_a_step = false);

  std::size_t in_flight() const { return in_flight_.size(); }
  std::size_t capacity() const { return ring_.size(); }

 private:
  // A step in flight, and the place on the host where its verdicts arrive.
  struct PendingStep {
    at::Tensor statuses;
    std::unique_ptr<Event> arrived;
    StepRecord record;

    // Each learner's, member by member.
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
  std::int64_t step_ = 0;  // the one that is being launched
  std::int64_t updates_launched_;
  std::int64_t full_steps_ = 0;
  std::int64_t misses_in_a_row_ = 0;  // full steps that did not fit the recording
  bool forms_may_differ_;             // between the full batches that could be replayed
  Device::CapturedGraph graph_;
  DeviceBatch::Form captured_form_ = DeviceBatch::Form::kUsual;
  bool low_memory_ = false;  // on some rank, eager work does not fit beside the recording
};

}  // namespace lockstep
