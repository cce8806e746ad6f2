#pragma once

#include <future>
#include <optional>

#include "launcher/placement.h"

namespace lockstep {

// Keeps track of which hosts and how many ranks a job should have, which may change while it runs.
class Resizer {
 public:
  explicit Resizer(const LaunchOptions& options);

  const Hosts& listed_hosts() const { return listed_; }
  // For the next start, on the hostfile as it is now. Throws like plan_placement().
  Placement plan();
  // No later plan has more, unless it is 0.
  void limit_ranks(int most) { most_ranks_ = most; }

  // These return whether the job should save and start again, and then say why.
  // For a changed hostfile, or a host that was left out and is back. It does not block while nothing changes.
  bool has_better_plan();
  // `ranks` replaces -np; 0 restores it.
  bool accepts(int ranks);

  // After the trainer has refused the last plan: whether the next will be one that it may take.
  bool falls_back(bool was_resized);

 private:
  // What a placement is planned from.
  struct Choice {
    LaunchOptions options;
    Hosts hosts;
  };

  Placement plan_for(Choice choice) const;
  bool has_too_many_ranks(const Placement& placement) const;
  bool notes_hostfile(const std::optional<std::string>& text);
  bool hostfile_has_changed();
  std::optional<std::string> returned_host();
  std::optional<Placement> adopt(const LaunchOptions& options, bool rereads_hosts);
  bool differs(const std::optional<Placement>& wanted, std::string_view reason) const;

  const LaunchOptions& given_;
  std::optional<std::string> seen_hostfile_;
  std::optional<std::string> settling_hostfile_;
  bool hostfile_is_new_ = false;  // until a placement has come of it
  Clock::time_point hostfile_read_;
  Hosts listed_;  // by the last hostfile that was good
  Choice next_;
  Choice running_;  // with only the hosts that answered
  Choice earlier_;  // likewise, of the start before
  Placement placement_;
  int most_ranks_ = 0;
  Hosts left_out_;  // that did not answer
  Clock::time_point hosts_asked_;
  std::future<std::optional<std::string>> asking_;
};

}  // namespace lockstep
