#pragma once

#include <memory>

#include "base/error.h"
#include "collectives/mpi/world.h"
#include "job/run_folder.h"
#include "proto/layers.h"
#include "worker/rank/activity.h"
#include "worker/rank/requests.h"
#include "worker/train/job.h"

namespace lockstep {

// A Session is one start of the trainer on one rank: it takes its device, joins its peers and runs the mode.
// Whatever a collective may use is a member, and so outlives a throw.
class Session {
 public:
  Session(Configuration configuration, const Registry& registry, const World& world, Communicator& host,
          Activity& activity, Requests& requests);
  ~Session();

  // Takes the device and joins the peers. Call either this or run(), which goes on to run the mode.
  const Job& open();
  ExitCode run();
  // Throws unless all ranks have these settings, and their number suits those. Collective.
  void check_settings(const Config& config) const;
  // Points the log and the ranks' addresses at the folder.
  void publish(const RunFolder& folder) const;
  // All ranks call close() together, before MPI ends.
  void close();
  // A rank calls this before it ends the job by itself.
  void announce_failure() const;

 private:
  struct Parts;

  const Configuration configuration_;
  const Registry& registry_;
  const World& world_;
  Communicator& host_;
  Activity& activity_;
  Requests& requests_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
