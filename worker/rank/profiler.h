#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "worker/rank/rank.h"

namespace lockstep {

struct ProfilerSettings {
  std::int64_t first_step = 0;  // of the planned trace; 0 for none
  std::int64_t steps = 0;
  bool operators = false;
  bool metrics_debug = false;
  std::filesystem::path folder;  // for the trace
};

// The training thread's part in profiling: LibTorch's operators for whichever trace wants them, the capture
// that profile_step plans, and the report of metrics_debug.
class Profiler {
 public:
  Profiler(const Rank& rank, ProfilerSettings settings) : rank_(rank), settings_(std::move(settings)) {}
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler() { hook_operators(false); }

  // Both are collective.
  void before_step(std::int64_t step, bool starts_epoch);
  void finish();

 private:
  void hook_operators(bool wanted);
  void write_planned();
  void report() const;

  Rank rank_;
  const ProfilerSettings settings_;
  std::optional<Activity::Trace> planned_;
  std::optional<std::uint64_t> hook_;
};

}  // namespace lockstep
