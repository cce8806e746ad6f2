#include "worker/control/requests.h"

#include <csignal>
#include <cstdint>
#include <initializer_list>

namespace lockstep {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<std::uint64_t> received{0};  // a bit for each signal

}  // namespace

Requests::Requests() {
  for (const int number : {SIGUSR1, SIGTERM, SIGINT}) {
    struct sigaction action{};
    action.sa_handler = [](int signal) { received |= std::uint64_t{1} << signal; };
    action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
    ::sigaction(number, &action, nullptr);
  }
}

bool Requests::stop_wanted() const { return stop_ || received != 0; }
bool Requests::terminated() { return (received >> SIGTERM & 1) != 0; }

}  // namespace lockstep
