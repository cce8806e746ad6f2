#pragma once

#include <atomic>
#include <cstdint>

#include "base/pulse.h"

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

// What a rank is doing. The training thread writes it; any thread may read it.
class Activity {
 public:
  Pulse& pulse() { return pulse_; }

  // Ends the phase before.
  void enter(Phase phase);
  void set_step(std::int64_t step) { step_ = step; }
  std::int64_t step() const { return step_; }

 private:
  Pulse pulse_;
  std::atomic<Phase> phase_{Phase::kStarting};
  std::atomic<std::int64_t> step_{0};
};

}  // namespace lockstep
