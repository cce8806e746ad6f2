#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "collectives/communicator.h"
#include "worker/rank/endpoint.h"
#include "worker/rank/survey.h"

namespace lockstep {

// A communicator times out this much later than the watchdog, since its report can't name the rank at fault.
constexpr Seconds kWatchdogHeadStart{4};

struct WatchdogSettings {
  Seconds timeout;     // This limits the time without progress.
  Seconds io_timeout;  // This limits the time to open data, or to read or write a checkpoint.
};

// Ends a job that has stalled, naming the rank at fault. When this rank has made no progress for
// collective_timeout, the watchdog surveys the job, and keeps waiting as long as any rank makes progress.
// Before the job ends, one survivor gets time to save.
class Watchdog {
 public:
  Watchdog(const WatchdogSettings& settings, int rank, const Endpoint& endpoint, Activity& activity);

  // Has `peers` aborted before a rescue, since a pending device collective can block the training thread.
  void abort_before_saving(const std::shared_ptr<Communicator>& peers) { device_peers_ = peers; }

 private:
  void watch(const std::stop_token& stop);
  bool in_patient_work() const;
  void inquire(const std::stop_token& stop);
  void look_for_the_dead(const std::stop_token& stop);
  Survey survey() const;
  void end_job(const Survey& found, const std::stop_token& stop);
  struct Blame {
    std::string report;
    std::optional<int> saver;
  };
  Blame blame(const Survey& found) const;
  [[noreturn]] void leave_after(std::optional<int> saver);
  void await_own_save();
  void await_save_by(int saver);

  Seconds timeout_;
  Seconds io_timeout_;
  int rank_;
  const Endpoint& endpoint_;
  Activity& activity_;
  std::atomic<std::weak_ptr<Communicator>> device_peers_;
  std::jthread thread_;
};

}  // namespace lockstep
