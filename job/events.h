#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/control.pb.h"

namespace lockstep {

// trainrun sets this variable. Under any other launcher, nothing would take the events out of the output.
constexpr const char* kEventsVariable = "LOCKSTEP_LAUNCHER_EVENTS";

// A program that runs trainrun or the trainer sets this variable to get the events that are meant for it, on
// standard error. With the value "bar" it draws the progress itself, so the lines about steps go only to the
// log file.
constexpr const char* kCallerVariable = "LOCKSTEP_CALLER_EVENTS";

// Returns the event as one line, with its newline.
std::string event_line(LauncherEvent::Kind kind, int ranks = 0, const std::string& folder = "");
void tell_launcher(LauncherEvent::Kind kind, int ranks = 0, const std::string& folder = "");

// These two functions do nothing unless the caller has asked for events. After report_to_caller(), each
// logged error is also sent as an event.
void report_to_caller();
void tell_caller(LauncherEvent::Kind kind, std::string_view text = "", std::int64_t step = 0,
                 std::int64_t last_step = 0);

// An EventFilter takes the launcher's events out of a stream that arrives in pieces. Events that are meant
// for the caller stay in the stream, whole.
class EventFilter {
 public:
  // Returns the text without the launcher's events. A possible start of an event waits for the next piece.
  std::string pass(std::string_view piece);
  // Returns the text that is still held, for the end of the stream.
  const std::string& held() const { return held_; }
  bool saw(LauncherEvent::Kind kind) const;
  // Removes and returns the oldest event of that kind.
  std::optional<LauncherEvent> take(LauncherEvent::Kind kind);

 private:
  std::string held_;
  std::vector<LauncherEvent> events_;
};

}  // namespace lockstep
