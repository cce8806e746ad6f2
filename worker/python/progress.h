#pragma once

#include <pthread.h>

#include <thread>

#include "base/files.h"
#include "worker/rank/activity.h"

namespace lockstep {

// A monitor tells the watchdog how the user's Python is doing. Any operator that the training thread runs
// counts as progress, so a long generate() is no stall. A thread that runs none is asked for its stack.
class ProgressMonitor {
 public:
  // The calling thread is the training thread. Python's faulthandler must answer `stack_signal` by writing
  // that thread's stack to stack_file().
  ProgressMonitor(Activity& activity, Seconds timeout, int stack_signal);

  int stack_file() const { return stack_file_.get(); }
  // While the monitor is patient, the script may take any time between its calls.
  void set_patient(bool patient) { patient_ = patient; }

 private:
  void watch(const std::stop_token& stop) const;
  std::string read_stack();

  Heartbeat& heartbeat_;
  Seconds timeout_;
  int stack_signal_;
  pthread_t training_thread_ = ::pthread_self();
  Descriptor stack_file_;
  std::mutex stack_mutex_;
  std::atomic<bool> patient_ = false;
  std::jthread thread_;
};

}  // namespace lockstep
