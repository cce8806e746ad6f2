#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace lockstep {

// After a rank is lost, one survivor saves the last finished step. Its watchdog decides that, and its
// training thread, which alone knows whether the state is consistent, saves. This class links the two.
class Rescue {
 public:
  // While an Offer lives, the training thread handles the error for a lost rank by calling serve().
  class Offer {
   public:
    explicit Offer(Rescue& rescue) : rescue_(rescue) { rescue.change(State::kNotOffered, State::kOffered); }
    Offer(const Offer&) = delete;
    Offer& operator=(const Offer&) = delete;
    ~Offer();

    // Calls `save` if this rank is chosen; `save` returns whether it wrote a checkpoint. serve() returns only
    // if the watchdogs find no lost rank. Otherwise the watchdog ends the process.
    void serve(const std::function<bool()>& save) const;

   private:
    Rescue& rescue_;
  };

  // Makes the watchdog look for a dead rank now. Any thread may call this.
  void suspect_loss() { suspected_ = true; }

  // Only the watchdog calls the remaining methods.
  bool take_suspicion() { return suspected_.exchange(false); }
  // Asks this rank's training thread to save. Returns false if it has made no offer.
  bool ask() { return change(State::kOffered, State::kAsked); }
  // Keeps this rank from ending the job while another rank saves.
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
