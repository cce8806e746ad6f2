#include "job/events.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <random>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "proto/json.h"

namespace lockstep {
namespace {

constexpr std::string_view kEventPrefix = "\036lockstep ";  // No log line has ASCII's record separator.
constexpr std::size_t kLongestEvent = 8192;                 // An event may hold a path, in base 64.
constexpr std::size_t kLongestPiece = 1024;

std::string line_of(const LauncherEvent& event) {
  std::string json = to_json(event);
  std::erase(json, '\n');
  return fmt::format("{}{}\n", kEventPrefix, json);
}

}  // namespace

std::string event_line(LauncherEvent::Kind kind, int ranks, const std::string& folder) {
  LauncherEvent event;
  event.set_kind(kind);
  event.set_ranks(ranks);
  event.set_folder(folder);
  return line_of(event);
}

void tell_launcher(LauncherEvent::Kind kind, int ranks, const std::string& folder) {
  if (environment_value(kEventsVariable)) std::fputs(event_line(kind, ranks, folder).c_str(), stderr);
}

void report_to_caller() {
  if (environment_value(kCallerVariable) == "bar") log::hide_progress();
  log::observe_errors([](std::string_view text) { tell_caller(LauncherEvent::ERROR, text); });
}

void tell_caller(LauncherEvent::Kind kind, std::string_view text, std::int64_t step, std::int64_t last_step) {
  if (!environment_value(kCallerVariable)) return;
  LauncherEvent event;
  event.set_kind(kind);
  event.set_id(std::random_device()());
  event.set_step(step);
  event.set_last_step(last_step);
  for (event.set_continues(true); event.continues(); text.remove_prefix(event.text().size())) {
    event.set_text(text.substr(0, kLongestPiece));
    event.set_continues(text.size() > kLongestPiece);
    std::fputs(line_of(event).c_str(), stderr);
  }
}

std::string EventFilter::pass(std::string_view piece) {
  const std::string stream = std::exchange(held_, "").append(piece);
  std::string text;
  for (std::string_view rest = stream; !rest.empty();) {
    const std::size_t start = std::min(rest.find(kEventPrefix.front()), rest.size());
    text += rest.substr(0, start);
    rest.remove_prefix(start);

    const std::size_t end = rest.substr(0, kLongestEvent).find('\n');
    const bool may_be_event = kEventPrefix.starts_with(rest.substr(0, kEventPrefix.size()));
    if (may_be_event && end == std::string_view::npos && rest.size() < kLongestEvent) {
      held_ = rest;
      break;
    }
    LauncherEvent event;
    const bool is_event = may_be_event && end != std::string_view::npos &&
                          from_json(rest.substr(0, end).substr(kEventPrefix.size()), event);
    if (is_event) {
      if (event.kind() >= LauncherEvent::ERROR) {
        text += rest.substr(0, end + 1);
      } else {
        events_.push_back(event);
      }
      rest.remove_prefix(end + 1);
    } else {
      text += rest.front();
      rest.remove_prefix(1);
    }
  }
  return text;
}

bool EventFilter::saw(LauncherEvent::Kind kind) const {
  return std::ranges::count(events_, kind, &LauncherEvent::kind) > 0;
}

std::optional<LauncherEvent> EventFilter::take(LauncherEvent::Kind kind) {
  const auto found = std::ranges::find(events_, kind, &LauncherEvent::kind);
  if (found == events_.end()) return std::nullopt;
  LauncherEvent event = *found;
  events_.erase(found);
  return event;
}

}  // namespace lockstep
