#include "worker/rank/requests.h"

#include <csignal>
#include <initializer_list>

namespace lockstep {
namespace {

// These are globals because a signal handler can reach nothing else.
std::atomic<bool> stop_signal{false};
std::atomic<bool> teardown_signal{false};
std::atomic<bool> refusal_signal{false};

void on_signal(int number) {
  if (number != SIGCONT) (number == SIGUSR2 ? refusal_signal : stop_signal) = true;
  if (number == SIGCONT || number == SIGTERM) teardown_signal = true;
}

}  // namespace

Requests::Requests() {
  for (const int number : {SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGCONT}) {
    struct sigaction action{};
    action.sa_handler = on_signal;
    action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
    ::sigaction(number, &action, nullptr);
  }
}

bool Requests::stop_wanted() const { return stop_ || stop_signal; }
bool Requests::take_teardown_signal() { return teardown_signal.exchange(false); }
bool Requests::take_refusal_signal() { return refusal_signal.exchange(false); }

}  // namespace lockstep
