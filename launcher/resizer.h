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
  // Plans the next start, from the hostfile as it is now. Throws like plan_placement().
  Placement plan();
  // Limits later plans to `most` ranks; 0 means no limit.
  void limit_ranks(int most) { most_ranks_ = most; }

  // Returns whether the job should save and restart, because the hostfile has changed or a lost host is back,
  // and logs the reason. It does not block while nothing changes.
  bool has_better_plan();
  // Returns whether the job should restart with `ranks` in place of -np, and logs why. 0 restores -np.
  bool accepts(int ranks);

  // After the trainer has refused the last plan, returns whether the next will be one that it may accept.
  bool falls_back(bool was_resized);

 private:
  // A choice holds the inputs that a placement is planned from.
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
  bool hostfile_is_new_ = false;  // This stays true until the new hostfile has given a placement.
  Clock::time_point hostfile_read_;
  Hosts listed_;  // These hosts come from the last valid hostfile.
  Choice next_;
  Choice running_;  // The running start's choice has only the hosts that answered.
  Choice earlier_;  // The previous start's choice also has only the hosts that answered.
  Placement placement_;
  int most_ranks_ = 0;
  Hosts left_out_;  // These hosts did not answer.
  Clock::time_point hosts_asked_;
  std::future<std::optional<std::string>> asking_;
};

}  // namespace lockstep
