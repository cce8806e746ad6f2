#include "worker/rank/profiler.h"

#include <ATen/record_function.h>

#include "base/files.h"
#include "base/log.h"
#include "collectives/exchange.h"
#include "job/handle.h"
#include "worker/rank/readings.h"

namespace lockstep {
namespace {

// LibTorch's callbacks are plain function pointers, so they can't capture the observer.
thread_local Activity* observer = nullptr;

struct OperatorStart : at::ObserverContext {
  Clock::time_point time = Clock::now();
};

at::RecordFunctionCallback operator_callback() {
  return at::RecordFunctionCallback(
      [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
        return std::make_unique<OperatorStart>();
      },
      [](const at::RecordFunction& call, at::ObserverContext* start) {
        if (observer != nullptr)
          observer->note_operator(call.name(), static_cast<OperatorStart*>(start)->time);
      });
}

}  // namespace

void Profiler::before_step(std::int64_t step, bool starts_epoch) {
  if (planned_ && step - settings_.first_step >= settings_.steps) write_planned();
  if (step == settings_.first_step) planned_.emplace(rank_.activity, settings_.operators);
  if (starts_epoch && step > 1) report();
  hook_operators(rank_.activity.operators_wanted());
}

void Profiler::finish() {
  if (planned_) write_planned();
  report();
}

void Profiler::hook_operators(bool wanted) {
  if (wanted && !hook_) hook_ = at::addThreadLocalCallback(operator_callback());
  if (!wanted && hook_) {
    at::removeCallback(*hook_);
    hook_.reset();
  }
  observer = wanted ? &rank_.activity : nullptr;
}

void Profiler::write_planned() {
  const auto events = gather_texts(rank_.host, planned_ ? planned_->events(rank_.host.rank()) : "");
  planned_.reset();
  on_first_rank(rank_.host, [&] {
    const fs::path path = settings_.folder / fmt::format("profile-step-{}.json", settings_.first_step);
    write_atomically(path, merge_traces(events));
    log::info("wrote the trace {}", path.string());
  });
}

void Profiler::report() const {
  if (!settings_.metrics_debug) return;
  for (const std::string& line : debug_report(rank_.activity)) log::info("{}", line);
}

}  // namespace lockstep
