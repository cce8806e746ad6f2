#pragma once

#include <atomic>

#include "worker/rank/rescue.h"

namespace lockstep {

struct ControlFlags {
  bool stop = false;
  bool save = false;

  bool operator==(const ControlFlags&) const = default;
};

// Collects the requests that reach this rank from any thread or by a signal. All ranks act on them together.
class Requests {
 public:
  Requests() { take_signals(); }

  // Installs handlers so that USR1, TERM and INT request a stop. A second INT ends the process at once.
  static void take_signals();
  // Puts back the handlers that take_signals() has replaced. It is safe in the child of a fork.
  static void release_signals();
  // Drops a request to stop that has been served.
  void forget_stop();

  void ask_to_stop() { stop_ = true; }
  void ask_to_save() { save_ = true; }

  bool stop_wanted() const;
  // Returns whether CONT or TERM has come since the last call. mpirun sends both when another rank dies.
  static bool take_teardown_signal();
  // Returns whether USR2, with which trainrun declines to resize the job, has come since the last call.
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
