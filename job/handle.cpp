#include "job/handle.h"

#include <fmt/ranges.h>

#include "proto/json.h"

namespace lockstep {

JobHandle JobHandle::only(std::span<const int> ranks) const {
  JobHandle part{.token = token};
  for (const int rank : ranks) *part.cluster.add_ranks() = cluster.ranks(rank);
  return part;
}

std::vector<std::optional<http::Response>> JobHandle::ask_all(http::Request request, Seconds timeout) const {
  std::vector<std::string> addresses;
  for (const Cluster::Rank& rank : cluster.ranks()) addresses.push_back(rank.address());
  request.token = token;
  auto answers = http::ask_all(addresses, request, timeout);
  // Another job may have the port by now; it refuses this token.
  for (auto& answer : answers) {
    if (answer && answer->status != 200) answer.reset();
  }
  return answers;
}

std::vector<std::optional<RankStatus>> JobHandle::statuses(Seconds timeout) const {
  std::vector<std::optional<RankStatus>> all;
  for (const auto& answer : ask_all({"GET", "/status"}, timeout)) {
    RankStatus status;
    all.push_back(answer && from_json(answer->body, status) ? std::optional(status) : std::nullopt);
  }
  return all;
}

std::string merge_traces(const std::vector<std::string>& events) {
  return fmt::format("{{\"traceEvents\": [\n{}\n]}}\n", fmt::join(events, ",\n"));
}

}  // namespace lockstep
