#pragma once

#include <cstdint>
#include <optional>

#include "worker/tasks/context.h"

namespace lockstep {

// The training thread's part in profiling: LibTorch's operators for whichever trace wants them, the capture
// that profile_step plans, and the report of metrics_debug.
class Profiler {
 public:
  explicit Profiler(const Context& context) : context_(context) {}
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

  const Context& context_;
  std::optional<Activity::Trace> planned_;
  std::optional<std::uint64_t> hook_;
};

}  // namespace lockstep
