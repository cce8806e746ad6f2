#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "worker/rank/rank.h"

namespace lockstep {

struct ProfilerSettings {
  std::int64_t first_step = 0;  // The planned trace starts at this step; 0 disables it.
  std::int64_t steps = 0;
  bool operators = false;
  bool metrics_debug = false;
  std::filesystem::path folder;  // The trace is written to this folder.
};

// Does the training thread's part of profiling. It records LibTorch's operators for any trace that wants
// them, writes the trace that profile_step plans, and logs the report of metrics_debug.
class Profiler {
 public:
  Profiler(const Rank& rank, ProfilerSettings settings) : rank_(rank), settings_(std::move(settings)) {}
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler() { hook_operators(false); }

  // before_step() and finish() are collective.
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
