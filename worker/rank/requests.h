#pragma once

#include <atomic>

#include "worker/rank/rescue.h"

namespace lockstep {

struct ControlFlags {
  bool stop = false;
  bool save = false;

  bool operator==(const ControlFlags&) const = default;
};

// What this rank has been asked to do, from any thread or by a signal. Acting on it takes all ranks.
class Requests {
 public:
  // From here on USR1, TERM and INT ask for a stop. A second INT ends the process at once.
  Requests();

  void ask_to_stop() { stop_ = true; }
  void ask_to_save() { save_ = true; }

  bool stop_wanted() const;
  // Whether CONT or TERM has come since the last call. When a rank dies, mpirun sends the others both.
  static bool take_teardown_signal();
  // Whether USR2 has come since the last call, with which trainrun declines to resize the job.
  static bool take_refusal_signal();
  // A request to save is handed out once; a request to stop stays.
  ControlFlags take() { return {stop_wanted(), save_.exchange(false)}; }

  Rescue& rescue() { return rescue_; }

 private:
  Rescue rescue_;
  std::atomic<bool> stop_{false};
  std::atomic<bool> save_{false};
};

}  // namespace lockstep
