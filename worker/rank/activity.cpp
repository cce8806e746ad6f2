#include "worker/rank/activity.h"

#include <algorithm>
#include <utility>

#include "base/json.h"

namespace lockstep {
namespace {

constexpr std::size_t kStepsKept = 1024;
constexpr std::size_t kMaxSpans = 500'000;

}  // namespace

void Activity::enter(Phase phase) {
  heartbeat_.beat();
  const std::scoped_lock lock(mutex_);
  close_span();
  phase_ = phase;
}

void Activity::finish_step(std::int64_t step, std::int64_t samples) {
  step_ = step;
  const std::scoped_lock lock(mutex_);
  if (latest_.size() == kStepsKept) latest_.pop_front();
  latest_.push_back({samples, std::exchange(this_step_, {})});
}

void Activity::close_span() {
  const auto now = Clock::now();
  const auto began = std::exchange(entered_, now);
  const auto index = static_cast<std::size_t>(phase_);
  total_[index] += Seconds(now - began).count();
  if (phase_ >= Phase::kLoading && phase_ <= Phase::kUpdate)
    this_step_[index] += Seconds(now - began).count();
  trace(kPhaseNames[index], began, now, false);
}

void Activity::note_operator(std::string_view name, Clock::time_point begin) {
  const std::scoped_lock lock(mutex_);
  trace(name, begin, Clock::now(), true);
}

void Activity::trace(std::string_view name, Clock::time_point begin, Clock::time_point end,
                     bool is_operator) {
  for (Trace* open : traces_) {
    if ((open->operators_ || !is_operator) && open->spans_.size() < kMaxSpans)
      open->spans_.push_back({std::string(name), begin, end});
  }
}

Activity::Snapshot Activity::snapshot(std::size_t steps) const {
  const std::scoped_lock lock(mutex_);
  const auto count = static_cast<std::ptrdiff_t>(std::min(steps, latest_.size()));
  return {phase_, since(entered_), total_, {latest_.end() - count, latest_.end()}};
}

Activity::Trace::Trace(Activity& activity, bool operators) : activity_(activity), operators_(operators) {
  const std::scoped_lock lock(activity_.mutex_);
  activity_.traces_.push_back(this);
  if (operators_) ++activity_.operator_traces_;
}

Activity::Trace::~Trace() {
  const std::scoped_lock lock(activity_.mutex_);
  activity_.traces_.remove(this);
  if (operators_) --activity_.operator_traces_;
}

std::string Activity::Trace::events(int rank) const {
  std::deque<Span> spans;
  {
    const std::scoped_lock lock(activity_.mutex_);
    spans = spans_;
    // The phase in progress is included, since in a stalled job it is the only one.
    spans.push_back({std::string(kPhaseNames[static_cast<std::size_t>(activity_.phase_)]), activity_.entered_,
                     Clock::now()});
  }
  // Unix time lines up the lanes of several hosts, and whole microseconds make spans nest exactly.
  const auto shift = std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  const auto microseconds = [&](Clock::time_point time) {
    return std::chrono::floor<std::chrono::microseconds>(time.time_since_epoch() + shift).count();
  };
  // Events are serialised one by one, since a JSON tree of them all takes ten times the memory of their text.
  std::string text = dump_json({{"ph", "M"},
                                {"name", "process_name"},
                                {"pid", rank},
                                {"args", {{"name", "rank " + std::to_string(rank)}}}});
  for (const auto& [name, begin, end] : spans) {
    const std::int64_t start = microseconds(begin);
    text += ",\n" + dump_json({{"ph", "X"},
                               {"name", name},
                               {"pid", rank},
                               {"tid", 0},
                               {"ts", start},
                               {"dur", microseconds(end) - start}});
  }
  return text;
}

}  // namespace lockstep
