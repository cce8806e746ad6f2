#pragma once

#include <future>
#include <optional>

#include "launcher/placement.h"

namespace lockstep {

// Keeps track of which hosts and how many ranks a job should have, which may change while it runs.
class Resizer {
 public:
  explicit Resizer(const LaunchOptions& options);

  // For the next start, on the hostfile as it is now. Throws like plan_placement().
  Placement plan();
  // No later plan has more, unless it is 0.
  void limit_ranks(int most) { most_ranks_ = most; }

  // These return whether the job should save and start again, and then say why.
  // For a changed hostfile, or a host that was left out and is back. It does not block while nothing changes.
  bool has_better_plan();
  // `ranks` replaces -np; 0 restores it.
  bool accepts(int ranks);

 private:
  Placement plan_for(const Hosts& hosts, LaunchOptions options) const;
  bool hostfile_has_changed();
  std::optional<std::string> returned_host();
  std::optional<Placement> adopt(const LaunchOptions& options, bool rereads_hosts);
  bool differs(const std::optional<Placement>& wanted, std::string_view reason) const;

  const LaunchOptions& given_;
  LaunchOptions options_;  // as they have been resized
  std::optional<std::string> seen_hostfile_;
  std::optional<std::string> settling_hostfile_;
  Clock::time_point hostfile_read_;
  Hosts hosts_;  // from the last hostfile that was good
  Placement placement_;
  int most_ranks_ = 0;
  Hosts left_out_;  // that did not answer
  Clock::time_point hosts_asked_;
  std::future<std::optional<std::string>> asking_;
};

}  // namespace lockstep
