#pragma once

#include "loader/sample_order.h"
#include "worker/core/metrics.h"
#include "worker/kernels/update.h"
#include "worker/rank/requests.h"

namespace lockstep {

struct Fault {
  StepStatus::Fault kind = StepStatus::Fault::kNone;
  int blamed_rank = 0;
};

// A BatchExtent says where a global batch lies in the data.
struct BatchExtent {
  Cursor cursor;
  Cursor next;
  std::int64_t positions;  // The batch spans this many positions of its epoch, bad files included.
  std::int64_t samples;
  std::int64_t skipped_files = 0;
};

struct StepResult {
  StepRecord record;
  std::vector<Fault> faults;  // indexed by member
  ControlFlags flags;         // A flag is set if any rank has set it.
  bool unlabelled = false;    // A step without labels has changed nothing.
  bool ends_run = false;      // The user's code has made this step the last.
};

// A Stepper takes the loop's steps. It launches each and collects its result later, so that the host may stay
// ahead of the device.
class Stepper {
 public:
  virtual ~Stepper() = default;

  // Moves on to the next global batch, for launch() to train on. Collective.
  virtual BatchExtent take_batch() = 0;
  // `record` comes back from retire(), with the losses. If it has no samples, the step changes nothing.
  virtual void launch(const StepRecord& record, ControlFlags flags) = 0;
  // Waits for the oldest step in flight. If the wait throws, the step stays in flight.
  virtual StepResult retire() = 0;
  // Recovers from a lost rank: only the steps that were applied stay in flight, and the state is as they left
  // it. Throws the reason if that can't be done.
  virtual void undo_unfinished_steps() = 0;
  // Call this before other work on the model. Memory always counts as short for work that
  // `may_outgrow_a_step`.
  virtual void make_room(bool /*may_outgrow_a_step*/) {}

  virtual std::size_t in_flight() const = 0;
  virtual std::size_t capacity() const = 0;
};

}  // namespace lockstep
