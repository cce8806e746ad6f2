#include "worker/report/console.h"

#include <unistd.h>

#include "base/child.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/events.h"
#include "loader/sample_order.h"

namespace lockstep {
namespace {

constexpr Seconds kRedrawInterval{0.1};
constexpr int kBarWidth = 30;

// mpirun gives each rank a pseudo-terminal wherever its own output goes, so mpirun's output is what counts.
bool output_is_terminal() {
  if (environment_value("NO_COLOR")) return false;  // The bar has no colour, but it uses escape codes too.
  if (::isatty(STDOUT_FILENO) == 0 || environment_value("TERM").value_or("dumb") == "dumb") return false;
  if (!environment_value("OMPI_COMM_WORLD_SIZE")) return true;
  std::error_code ignored;
  const fs::path target = fs::read_symlink(fmt::format("/proc/{}/fd/1", first_parent()), ignored);
  const bool terminal = target.string().starts_with("/dev/pts/") || target.string().starts_with("/dev/tty");
  return terminal &&
         target != fs::read_symlink("/proc/self/fd/1", ignored);  // Equal paths mean a wrapper script.
}

}  // namespace

Console::Console() : terminal_(output_is_terminal()) {}

Console::~Console() { log::show_status_line(""); }

void Console::log_step(const StepRecord& record, RunExtent extent, double smoothed_rate,
                       double overall_rate) {
  std::string losses;
  for (const StepRecord::Member& member : record.members)
    losses += member.frozen ? " -" : fmt::format(" {:.5f}", member.loss);
  const std::int64_t last = extent.last_step == kUnknownCount ? 0 : extent.last_step;
  const std::string samples = extent.samples_per_epoch == 0
                                  ? count_of(record.epoch_samples, "sample")
                                  : fmt::format("{}/{} {:3}%", record.epoch_samples, extent.samples_per_epoch,
                                                100 * record.epoch_samples / extent.samples_per_epoch);
  log::write(log::Level::kProgress,
             fmt::format("epoch {}  step {}{}  [{}]  loss{}  {:.0f} samples/s ({:.0f} overall)", record.epoch,
                         record.step, last > 0 ? fmt::format("/{}", last) : "", samples, losses,
                         smoothed_rate, overall_rate));
  tell_caller(LauncherEvent::PROGRESS, "loss" + losses, record.step, last);
}

void Console::show_progress(const StepRecord& record, RunExtent extent, Seconds step_time) {
  ++steps_;
  time_ += step_time;
  if (!terminal_ || extent.last_step == kUnknownCount || since(last_drawn_) < kRedrawInterval) return;
  last_drawn_ = Clock::now();
  const double done = static_cast<double>(record.step) / static_cast<double>(extent.last_step);
  const auto left = static_cast<std::int64_t>((time_ / steps_ * (extent.last_step - record.step)).count());
  log::show_status_line(fmt::format("[{:<{}}] {:3.0f}%  step {}/{}  {}:{:02}:{:02} left",
                                    std::string(static_cast<std::size_t>(done * kBarWidth), '#'), kBarWidth,
                                    100 * done, record.step, extent.last_step, left / 3600, left / 60 % 60,
                                    left % 60));
}

}  // namespace lockstep
