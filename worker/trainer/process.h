#pragma once

#include "worker/modes/session.h"

namespace lockstep {

// A RankProcess makes this process a rank: it takes the signals, starts MPI and holds the session. MPI starts
// only once, so a process has at most one.
class RankProcess {
 public:
  RankProcess(const Configuration& configuration, const Registry& registry);

  Session& session() { return session_; }
  Communicator& host() const { return *host_; }
  Activity& activity() { return activity_; }

  // Reports what has failed on this rank alone, and ends the process, and with it the job.
  [[noreturn]] void die(const std::exception& error) const;
  // Closes the session and ends MPI. Collective.
  void leave();

 private:
  Seconds timeout_;
  Requests requests_;
  Activity activity_;
  std::unique_ptr<World> world_;
  std::unique_ptr<Communicator> host_;
  Session session_;
};

}  // namespace lockstep
