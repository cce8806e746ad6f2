#include "worker/control/requests.h"

#include <csignal>
#include <initializer_list>

namespace lockstep {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<bool> signalled{false};

}  // namespace

Requests::Requests() {
  for (const int number : {SIGUSR1, SIGTERM, SIGINT}) {
    struct sigaction action{};
    action.sa_handler = [](int) { signalled = true; };
    action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
    ::sigaction(number, &action, nullptr);
  }
}

bool Requests::stop_wanted() const { return stop_ || signalled; }

}  // namespace lockstep
