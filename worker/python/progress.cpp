#include "worker/python/progress.h"

#include <ATen/record_function.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "base/alarm.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr Seconds kLongestTick{1};
constexpr Seconds kStackWriteTime{0.05};

// Only the training thread has this set. LibTorch's callbacks are plain function pointers, and can't capture
// it.
thread_local Heartbeat* observed_heartbeat = nullptr;

std::unique_ptr<at::ObserverContext> beat_for_operator(const at::RecordFunction& /*call*/) {
  if (observed_heartbeat != nullptr) observed_heartbeat->beat();
  return nullptr;
}

}  // namespace

ProgressMonitor::ProgressMonitor(Activity& activity, Seconds timeout, int stack_signal)
    : heartbeat_(activity.heartbeat()),
      timeout_(timeout),
      stack_signal_(stack_signal),
      stack_file_(::memfd_create("lockstep-stack", MFD_CLOEXEC)),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {
  observed_heartbeat = &heartbeat_;
  activity.read_stack_with([this] { return read_stack(); });
}

// A callback slows every operator down, so it is there only while the rank is silent.
void ProgressMonitor::watch(const std::stop_token& stop) const {
  const Seconds tick = std::min(kLongestTick, timeout_ / 8);
  std::optional<at::CallbackHandle> callback;
  while (sleep_unless_stopped(stop, tick)) {
    if (patient_ && !heartbeat_.waiting()) heartbeat_.beat();
    const bool is_silent = heartbeat_.local_silence() > tick && !heartbeat_.waiting();
    if (is_silent && !callback) {
      callback = at::addGlobalCallback(at::RecordFunctionCallback(beat_for_operator));
    } else if (!is_silent && callback) {
      at::removeCallback(*callback);
      callback.reset();
    }
  }
}

// A signal gets the stack even from a thread that holds Python's lock.
std::string ProgressMonitor::read_stack() {
  if (heartbeat_.waiting() || heartbeat_.local_silence() < timeout_ / 2) return "";
  const std::scoped_lock lock(stack_mutex_);
  if (::ftruncate(stack_file(), 0) != 0) return "";
  ::lseek(stack_file(), 0, SEEK_SET);
  ::pthread_kill(training_thread_, stack_signal_);
  std::this_thread::sleep_for(kStackWriteTime);
  return std::string(trim(try_read_file(fmt::format("/proc/self/fd/{}", stack_file())).value_or("")));
}

}  // namespace lockstep
