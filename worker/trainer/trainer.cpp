#include "worker/trainer/trainer.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <exception>
#include <optional>

#include "base/alarm.h"
#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "collectives/mpi/world.h"
#include "job/events.h"
#include "loader/download.h"
#include "proto/command_line.h"
#include "proto/help.h"
#include "proto/presets.h"
#include "worker/device/cuda.h"
#include "worker/modes/session.h"
#include "worker/rank/activity.h"
#include "worker/rank/arrival.h"
#include "worker/rank/guard.h"
#include "worker/rank/requests.h"
#include "worker/rank/warnings.h"
#include "worker/rank/watchdog.h"

namespace lockstep {
namespace {

// A step frees and allocates the same tensors as the one before. By default glibc hands that memory back
// to the kernel each time, and the step pays a page fault for every page of it.
void keep_freed_memory() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

std::string listing(const Registry& registry) {
  std::string text;
  const auto add = [&](std::string_view title, const auto& entries) {
    text += fmt::format("{}:\n", title);
    std::size_t width = 0;
    for (const auto& entry : entries) width = std::max(width, entry.name.size());
    for (const auto& entry : entries) text += fmt::format("  {:<{}}  {}\n", entry.name, width, entry.summary);
  };
  add("Presets (--experiment)", presets());
  add("Models (--model)", registry.models);
  add("Tasks (--task)", registry.tasks);
  add("Optimizers (--optimizer)", registry.optimizers);
  add("Schedules (--lr_scheduler_type)", registry.schedules);
  add("Modes (--mode)", registry.modes);
  text += "Data sets (--dataset):\n  demo imagenet";
  for (const PublishedSet& set : published_sets()) text += fmt::format(" {}", set.name);
  text += "\n";
  if (!registry.datasets.empty()) add("Added data sets", registry.datasets);
  return text;
}

std::string answer(const CommandLine& command, const Registry& registry) {
  switch (command.action) {
    case CommandLine::Action::kHelp: return help_text(false, registry.choices());
    case CommandLine::Action::kHelpAll: return help_text(true, registry.choices());
    case CommandLine::Action::kReference: return reference_markdown(registry.choices());
    case CommandLine::Action::kList: return listing(registry);
    case CommandLine::Action::kPrintConfig: return to_yaml(command.configuration.values);
    default:
      return fmt::format("trainer (Lockstep{}) {}\n",
                         cuda_version() > 0 ? fmt::format(" for CUDA {}", cuda_version()) : "", version());
  }
}

// Runs `body`. What fails on all ranks together is reported once; what fails on this rank alone is reported
// from here and ends the process, and with it the job.
ExitCode reporting_failures(const Session& session, const Communicator& host, const Activity& activity,
                            const std::function<ExitCode()>& body) {
  try {
    return body();
  } catch (const AgreedError& error) {
    if (host.rank() == 0) log::error("{}", error.what());
    return error.code();
  } catch (const std::exception& error) {
    log::error("rank {} on {}, step {}: {}", host.rank(), host_name(), activity.step(), report_of(error));
    session.announce_failure();
    std::_Exit(static_cast<int>(exit_code_of(error)));
  }
}

ExitCode join_and_run(const Configuration& configuration, const std::exception_ptr& refusal,
                      const Registry& registry) {
  const RuntimeConfig& runtime = configuration.values.runtime();
  const Seconds timeout(runtime.collective_timeout());
  TorchWarnings warnings;  // NOLINT(misc-const-correctness): LibTorch changes it
  Requests requests;
  Activity activity;
  const bool shared_memory = runtime.all_reduce_alg() == "auto" || runtime.all_reduce_alg() == "hierarchical";
  // mpirun makes each rank a process group's leader. The launcher's signals would kill a script in between.
  const Launch launch = launch_from_environment().value_or(Launch{});
  const bool is_leader = ::getpgrp() == ::getpid();
  const bool is_mpiruns_child = is_leader && launch.launcher == "mpirun";
  if (is_mpiruns_child) prepare_to_outlive_mpirun();
  if (is_leader) {
    const auto most_ranks = static_cast<int>(configuration.values.trainer().virtual_ranks());
    if (launch.rank == 0) tell_launcher(LauncherEvent::TRAINER_STARTED, most_ranks);
    if (launch.size > 1 && environment_value(kEventsVariable)) fork_guard();
  }
  const auto world = join_job({timeout, runtime.network_interface(), shared_memory});
  if (is_mpiruns_child) stop_when_mpirun_dies();
  if (world->rank() != 0) log::set_threshold(log::Level::kWarning);
  const auto host = world->connect({timeout + kWatchdogHeadStart, activity.heartbeat()});

  // The session is outside the handlers, so buffers that a collective may be using outlive a failure.
  Session session(configuration, registry, *world, *host, activity, requests);
  const ExitCode code = reporting_failures(session, *host, activity, [&] {
    together(*host, [&] {
      if (refusal) std::rethrow_exception(refusal);
    });
    return session.run();
  });
  return reporting_failures(session, *host, activity, [&] {
    session.close();
    const Alarm alarm(timeout + kWatchdogHeadStart,
                      [] { exit_now(ExitCode::kRankLost, "the run has ended, but not all ranks left MPI"); });
    world->leave();
    return code;
  });
}

}  // namespace

int run_trainer(const std::vector<std::string>& arguments, const Registry& registry) {
  keep_freed_memory();
  report_to_caller();
  const Launch launch = launch_from_environment().value_or(Launch{});
  try {
    CommandLine command;
    std::exception_ptr refusal;
    try {
      command = parse_command_line(arguments, registry.choices());
    } catch (const Error&) {
      // The error waits until the ranks can compare notes, since a file may be missing on one host only.
      if (launch.size == 1) throw;
      refusal = std::current_exception();
      command.configuration.values = default_config();
    }
    if (command.action == CommandLine::Action::kRun)
      return static_cast<int>(join_and_run(command.configuration, refusal, registry));
    if (launch.rank == 0) fmt::print("{}", answer(command, registry));
    return 0;
  } catch (const std::exception& error) {
    log::error("{}", first_line(error));
    return static_cast<int>(exit_code_of(error));
  }
}

}  // namespace lockstep
