#include "worker/trainer/process.h"

#include <malloc.h>
#include <unistd.h>

#include <climits>

#include "base/alarm.h"
#include "base/log.h"
#include "base/network.h"
#include "base/text.h"
#include "job/events.h"
#include "job/guard.h"
#include "worker/rank/arrival.h"
#include "worker/rank/watchdog.h"

namespace lockstep {
namespace {

// A step frees and allocates the same tensors as the one before. By default glibc hands that memory back
// to the kernel each time, and the step pays a page fault for every page of it.
void keep_freed_memory() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

std::unique_ptr<World> join_world(const Config& config) {
  keep_freed_memory();
  const RuntimeConfig& runtime = config.runtime();
  const bool shared_memory = runtime.all_reduce_alg() == "auto" || runtime.all_reduce_alg() == "hierarchical";
  // mpirun makes each rank a process group's leader. The launcher's signals would kill a script in between.
  const Launch launch = launch_from_environment().value_or(Launch{});
  const bool has_guard = adopt_guard();
  const bool is_leader = has_guard || ::getpgrp() == ::getpid();
  const bool is_mpiruns_child = is_leader && launch.launcher == "mpirun";
  if (is_mpiruns_child) prepare_to_outlive_mpirun();
  if (is_leader) {
    const auto most_ranks = static_cast<int>(config.trainer().virtual_ranks());
    if (launch.rank == 0) tell_launcher(LauncherEvent::TRAINER_STARTED, most_ranks);
    if (launch.size > 1 && environment_value(kEventsVariable) && !has_guard) fork_guard();
  }
  auto world = join_job({Seconds(runtime.collective_timeout()), runtime.network_interface(), shared_memory});
  if (is_mpiruns_child) stop_when_mpirun_dies();
  if (world->rank() != 0) log::set_threshold(log::Level::kWarning);
  return world;
}

}  // namespace

RankProcess::RankProcess(const Configuration& configuration, const Registry& registry)
    : timeout_(configuration.values.runtime().collective_timeout()),
      world_(join_world(configuration.values)),
      host_(world_->connect({timeout_ + kWatchdogHeadStart, activity_.heartbeat()})),
      session_(configuration, registry, *world_, *host_, activity_, requests_) {}

void RankProcess::die(const std::exception& error) const {
  log::error("rank {} on {}, step {}: {}", host_->rank(), host_name(), activity_.step(), report_of(error));
  session_.announce_failure();
  std::_Exit(static_cast<int>(exit_code_of(error)));
}

void RankProcess::leave() {
  session_.close();
  const Alarm alarm(timeout_ + kWatchdogHeadStart,
                    [] { exit_now(ExitCode::kRankLost, "the run has ended, but not all ranks left MPI"); });
  world_->leave();
}

}  // namespace lockstep
