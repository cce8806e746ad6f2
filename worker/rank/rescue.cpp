#include "worker/rank/rescue.h"

#include <thread>

#include "base/time.h"

namespace lockstep {
namespace {

// serve() waits this long, since MPI may report a broken connection before any watchdog has looked.
constexpr Seconds kDiagnosisTime{3};
constexpr Seconds kRequestInterval{0.002};

}  // namespace

Rescue::Offer::~Offer() { rescue_.state_ = State::kNotOffered; }

void Rescue::Offer::serve(const std::function<bool()>& save) const {
  rescue_.suspect_loss();
  for (const auto began = Clock::now();; std::this_thread::sleep_for(kRequestInterval)) {
    if (rescue_.is_asked()) rescue_.state_ = save() ? State::kSaved : State::kStandingBy;
    if (since(began) > kDiagnosisTime && rescue_.change(State::kOffered, State::kNotOffered)) return;
  }
}

}  // namespace lockstep
