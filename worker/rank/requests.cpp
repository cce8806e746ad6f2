#include "worker/rank/requests.h"

#include <array>
#include <csignal>
#include <utility>

namespace lockstep {
namespace {

constexpr std::array kSignals{SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGCONT};

bool has_signals = false;
std::array<struct sigaction, kSignals.size()> replaced_actions{};

// These are globals because a signal handler can reach nothing else.
std::atomic<bool> stop_signal{false};
std::atomic<bool> teardown_signal{false};
std::atomic<bool> refusal_signal{false};

void on_signal(int number) {
  if (number != SIGCONT) (number == SIGUSR2 ? refusal_signal : stop_signal) = true;
  if (number == SIGCONT || number == SIGTERM) teardown_signal = true;
}

}  // namespace

void Requests::take_signals() {
  if (std::exchange(has_signals, true)) return;
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    struct sigaction action{};
    action.sa_handler = on_signal;
    action.sa_flags = static_cast<int>(SA_RESTART | (kSignals[i] == SIGINT ? SA_RESETHAND : 0));
    ::sigaction(kSignals[i], &action, &replaced_actions[i]);
  }
}

void Requests::release_signals() {
  if (!std::exchange(has_signals, false)) return;
  for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], &replaced_actions[i], nullptr);
}

void Requests::forget_stop() { stop_ = stop_signal = false; }

bool Requests::stop_wanted() const { return stop_ || stop_signal; }
bool Requests::take_teardown_signal() { return teardown_signal.exchange(false); }
bool Requests::take_refusal_signal() { return refusal_signal.exchange(false); }

}  // namespace lockstep
