#include "worker/rank/readings.h"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep {
namespace {

constexpr std::size_t kStatusSteps = 32;
constexpr std::size_t kReportSteps = 1024;
constexpr auto kFirstStepPhase = static_cast<std::size_t>(Phase::kLoading);
constexpr auto kLastStepPhase = static_cast<std::size_t>(Phase::kUpdate);

}  // namespace

RankStatus status_of(Activity& activity, int rank) {
  const Activity::Snapshot snapshot = activity.snapshot(kStatusSteps);
  RankStatus status;
  status.set_rank(rank);
  status.set_step(activity.step());
  status.set_phase(kPhaseNames[static_cast<std::size_t>(snapshot.phase)]);
  status.set_collectives(activity.heartbeat().collectives_started());
  status.set_last_collective(activity.heartbeat().last_collective());
  status.set_idle_seconds(activity.heartbeat().local_silence().count());
  status.set_stalled_seconds(activity.heartbeat().silence().count());
  status.set_waiting(activity.heartbeat().waiting());
  status.set_stack(activity.stack());
  for (std::size_t phase = 0; phase < kPhaseNames.size(); ++phase) {
    (*status.mutable_total_seconds())[kPhaseNames[phase]] = snapshot.total[phase];
  }
  double samples = 0;
  double seconds = 0;
  for (const Activity::StepCost& cost : snapshot.latest) {
    samples += static_cast<double>(cost.samples);
    for (std::size_t phase = kFirstStepPhase; phase <= kLastStepPhase; ++phase) {
      seconds += cost.seconds[phase];
      (*status.mutable_step_seconds())[kPhaseNames[phase]] +=
          cost.seconds[phase] / static_cast<double>(snapshot.latest.size());
    }
  }
  status.set_rate(seconds > 0 ? samples / seconds : 0);
  return status;
}

std::string prometheus_text(const RankStatus& status) {
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view help) {
    text += fmt::format("# HELP lockstep_{0} {1}\n# TYPE lockstep_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
  };
  const auto single = [&](std::string_view name, std::string_view help, auto value) {
    declare(name, help);
    text += fmt::format("lockstep_{}{{rank=\"{}\"}} {}\n", name, status.rank(), value);
  };
  single("step", "Finished updates.", status.step());
  single("samples_per_second", "The whole job's rate over the latest steps.", status.rate());
  single("idle_seconds", "Time since this rank last made progress.", status.idle_seconds());
  single("collectives_total", "Collectives that this rank has started.", status.collectives());
  declare("phase_seconds_total", "This rank's time, by what it was doing.");
  for (const std::string_view phase : kPhaseNames) {
    text += fmt::format("lockstep_phase_seconds_total{{rank=\"{}\",phase=\"{}\"}} {}\n", status.rank(), phase,
                        status.total_seconds().at(phase));
  }
  return text;
}

std::vector<std::string> debug_report(Activity& activity) {
  const Activity::Snapshot snapshot = activity.snapshot(kReportSteps);
  std::vector<std::string> lines{
      fmt::format("counters: {} steps, {} collectives; per step, over the last {}:", activity.step(),
                  activity.heartbeat().collectives_started(), snapshot.latest.size())};
  for (std::size_t phase = kFirstStepPhase; phase <= kLastStepPhase && !snapshot.latest.empty(); ++phase) {
    std::vector<double> times(snapshot.latest.size());
    std::ranges::transform(snapshot.latest, times.begin(),
                           [&](const Activity::StepCost& cost) { return cost.seconds[phase]; });
    std::ranges::sort(times);
    std::string& line =
        lines.emplace_back(fmt::format("  {:<12}total {:8.2f} s", kPhaseNames[phase], snapshot.total[phase]));
    for (const std::size_t percent : {1, 10, 50, 90, 99})
      line += fmt::format("  p{} {:.3f} ms", percent, 1000 * times[times.size() * percent / 100]);
  }
  return lines;
}

}  // namespace lockstep
