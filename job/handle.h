#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/http.h"
#include "proto/control.pb.h"

namespace lockstep {

constexpr int kDefaultBasePort = 2410;
// When it is asked to resize a job, the launcher has this long to hear from every host or to give up on it.
constexpr Seconds kResizeTime{20};
// A rank gives one of these answers to a request to resize.
constexpr std::string_view kResizeAccepted = "restarting";
constexpr std::string_view kResizeDeclined = "unchanged";
constexpr std::string_view kResizeUnsupervised = "unsupervised";

// The launcher passes these to its workers as variables rather than flags, because it can launch any program.
constexpr const char* kBindingVariable = "LOCKSTEP_BINDING";  // "share" or "keep"
constexpr const char* kOwnerVariable = "LOCKSTEP_OWNER";      // the token in RunFolder::owner_lock()
constexpr const char* kEarlierFirstHostVariable = "LOCKSTEP_EARLIER_FIRST_HOST";  // rank 0's previous host

// A JobHandle has the addresses of a running job's ranks, and the token that authorises requests to them.
struct JobHandle {
  Cluster cluster;
  std::string token;

  JobHandle only(std::span<const int> ranks) const;
  std::vector<std::optional<http::Response>> ask_all(http::Request request, Seconds timeout) const;
  // Returns each rank's status, indexed by rank. The entry of a rank that did not answer is empty.
  std::vector<std::optional<RankStatus>> statuses(Seconds timeout) const;
};

// Merges each rank's comma-separated events into one Chrome trace.
std::string merge_traces(const std::vector<std::string>& events);

}  // namespace lockstep
