#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace lockstep {

// After a rank is lost, one survivor saves the last finished step. Its watchdog decides that, and its
// training thread, which alone knows whether the state is whole, does it. This is what passes between the
// two.
class Rescue {
 public:
  // While it lives, the training thread answers an error for a lost rank with serve().
  class Offer {
   public:
    explicit Offer(Rescue& rescue) : rescue_(rescue) { rescue.change(State::kNotOffered, State::kOffered); }
    Offer(const Offer&) = delete;
    Offer& operator=(const Offer&) = delete;
    ~Offer();

    // Calls `save` if this rank is chosen; that says whether it has written a checkpoint. Returns only if the
    // watchdogs find no rank to be lost. Otherwise the watchdog ends the process.
    void serve(const std::function<bool()>& save) const;

   private:
    Rescue& rescue_;
  };

  // From any thread: has the watchdog look for a dead rank now.
  void suspect_loss() { suspected_ = true; }

  // The rest is for the watchdog.
  bool take_suspicion() { return suspected_.exchange(false); }
  // This rank is chosen. Returns whether there is an offer.
  bool ask() { return change(State::kOffered, State::kAsked); }
  // Another is, and this one must not end the job meanwhile.
  void stand_by() { change(State::kOffered, State::kStandingBy); }
  bool is_asked() const { return state_ == State::kAsked; }
  bool has_saved() const { return state_ == State::kSaved; }

 private:
  enum class State : std::uint8_t { kNotOffered, kOffered, kStandingBy, kAsked, kSaved };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  std::atomic<State> state_{State::kNotOffered};
  std::atomic<bool> suspected_{false};
};

}  // namespace lockstep
