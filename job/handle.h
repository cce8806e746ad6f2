#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/http.h"
#include "proto/control.pb.h"

// What the launcher and the workers agree on.
namespace lockstep {

constexpr int kDefaultBasePort = 2410;
// For the launcher to hear from every host, or to give up on it, when it is asked to resize a job.
constexpr Seconds kResizeTime{20};
// A rank's answers to that.
constexpr std::string_view kResizeAccepted = "restarting";
constexpr std::string_view kResizeDeclined = "unchanged";
constexpr std::string_view kResizeUnsupervised = "unsupervised";

// From the launcher to its workers. Variables rather than flags, because it can launch any program.
constexpr const char* kBindingVariable = "LOCKSTEP_BINDING";  // "share" or "keep"
constexpr const char* kOwnerVariable = "LOCKSTEP_OWNER";      // the token in RunFolder::owner_lock()
constexpr const char* kEarlierFirstHostVariable =
    "LOCKSTEP_EARLIER_FIRST_HOST";  // where rank 0 ran before a restart

// The ranks of a running job, and the right to ask them.
struct JobHandle {
  Cluster cluster;
  std::string token;

  // The same job, with only these ranks to ask.
  JobHandle only(std::span<const int> ranks) const;
  std::vector<std::optional<http::Response>> ask_all(http::Request request, Seconds timeout) const;
  // By rank; empty for one that gave no answer.
  std::vector<std::optional<RankStatus>> statuses(Seconds timeout) const;
};

// One Chrome trace from each rank's comma-separated events.
std::string merge_traces(const std::vector<std::string>& events);

}  // namespace lockstep
