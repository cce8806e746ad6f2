#pragma once

#include <string>
#include <vector>

#include "collectives/communicator.h"

namespace lockstep {

// A script's ranks meet before anything that waits for all of them, and each says which call it is in. So a
// rank whose loop has taken another path, or has raised, is found at once and not by a timeout.
struct Arrival {
  enum class Kind : std::uint8_t {
    kCall,
    kCollective,  // The user's code has made the call, from within a forward or backward pass.
    kIdle,        // The rank has nothing to compute, and so can join another's kCollective.
    kFailure,     // `call` is the exit code, and `payload` the message.
  };

  Kind kind;
  std::string call;
  std::string payload;
};

// Returns every rank's arrival. It takes one all-gather unless a payload is large. Collective.
std::vector<Arrival> gather_arrivals(Communicator& control, const Arrival& local);

}  // namespace lockstep
