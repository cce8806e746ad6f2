#pragma once

#include <deque>

#include "worker/step/eager_step.h"
#include "worker/step/stepper.h"

namespace lockstep {

// This stepper feeds a task's steps and launches them on the device. Where the device allows, it captures a
// full step once as a CUDA graph and then replays it.
class DeviceStepper : public Stepper {
 public:
  // `logs_memory` has the first step say what its memory has gone to.
  DeviceStepper(const Rank& rank, StepSettings settings, Task& task, std::unique_ptr<Feeder> feeder,
                bool logs_memory);

  BatchExtent take_batch() override;
  void launch(const StepRecord& record, ControlFlags flags) override;
  StepResult retire() override;
  void undo_unfinished_steps() override;
  // If memory is short, this drops the CUDA graph until the next full step.
  void make_room(bool may_outgrow_a_step) override;

  std::size_t in_flight() const override { return in_flight_.size(); }
  std::size_t capacity() const override { return ring_.size(); }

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

  void launch_slices(const StepRecord& record, ControlFlags flags);
  bool try_to_undo();
  void run(std::span<const DeviceBatch> slices);
  void send_step_values(const StepRecord& record, ControlFlags flags);
  bool fits_graph(const DeviceBatch& batch) const;
  void drop_graph();
  void try_to_capture(const DeviceBatch& batch);

  Rank rank_;
  const StepSettings settings_;
  Task& task_;
  std::vector<Learner*> learners_;
  std::unique_ptr<Feeder> feeder_;  // A captured step reads the feeder's memory, so that outlives the graph.
  std::vector<DeviceBatch> slices_;
  bool logs_memory_;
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
