#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "base/time.h"

namespace lockstep {

// A thread that only naps, and yet finds this much time gone, was suspended with its process.
constexpr Seconds kSuspensionGap{1};

// A rank's signs of life. Deadlines count from the last beat, so slow work that moves is not a stall.
// Safe to use from any thread.
class Heartbeat {
 public:
  void beat() { last_beat_ = Clock::now(); }
  Seconds own_silence() const { return since(last_beat_); }
  // Another rank made progress this long ago, which is a reason to wait for it.
  void excuse(Seconds ago);
  Seconds silence() const { return std::min(own_silence(), since(last_excuse_)); }

  void set_waiting(bool waiting) { waiting_ = waiting; }
  bool waiting() const { return waiting_; }

  // Once the job has lost a rank, each check throws, which brings the training thread out of its step.
  void interrupt() { interrupted_ = true; }
  void check_interrupt() const;

  // `name` must be a literal.
  void note_collective(std::string_view name, std::size_t bytes);
  std::int64_t collectives_started() const;
  std::string last_collective() const;

 private:
  std::atomic<Clock::time_point> last_beat_{Clock::now()};
  std::atomic<Clock::time_point> last_excuse_{Clock::now()};
  std::atomic<bool> waiting_{false};
  std::atomic<bool> interrupted_{false};
  mutable std::mutex mutex_;
  std::int64_t collectives_ = 0;
  std::string_view last_name_;
  std::size_t last_bytes_ = 0;
};

}  // namespace lockstep
