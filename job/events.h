#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/control.pb.h"

namespace lockstep {

// trainrun sets it. Under any other launcher, nothing would take the events out of the output.
constexpr const char* kEventsVariable = "LOCKSTEP_LAUNCHER_EVENTS";

// One line, with its end.
std::string event_line(LauncherEvent::Kind kind, int ranks = 0, const std::string& folder = "");
void tell_launcher(LauncherEvent::Kind kind, int ranks = 0, const std::string& folder = "");

// Takes the events out of a stream that arrives in pieces.
class EventFilter {
 public:
  // Returns the other text. What may be the start of an event is held until the next piece.
  std::string pass(std::string_view piece);
  // At the end of the stream: the text that is still held.
  const std::string& held() const { return held_; }
  bool saw(LauncherEvent::Kind kind) const;
  // Removes the oldest of its kind.
  std::optional<LauncherEvent> take(LauncherEvent::Kind kind);

 private:
  std::string held_;
  std::vector<LauncherEvent> events_;
};

}  // namespace lockstep
