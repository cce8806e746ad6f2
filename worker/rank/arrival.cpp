#include "worker/rank/arrival.h"

#include <fmt/ranges.h>
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "base/alarm.h"
#include "base/files.h"
#include "base/network.h"
#include "base/text.h"
#include "worker/device/rdma.h"

namespace lockstep {
namespace {

// All ranks have started before the first exchange, so only the network can make it slow.
constexpr Seconds kFirstContactTime{15};
constexpr Seconds kReportDelay{4};  // This is longer than mpirun takes to end the job.

// Before MPI is up, the launcher's session folder on each host is all that the ranks have in common.
fs::path marker_of(int rank) {
  const auto folder = environment_value("PMIX_SERVER_TMPDIR");
  return folder ? fs::path(*folder) / fmt::format("lockstep-arrived-{}-{}",
                                                  environment_value("PMIX_NAMESPACE").value_or(""), rank)
                : "";
}

[[noreturn]] void report_absence(const Launch& launch, Seconds timeout) {
  std::vector<int> here;
  std::vector<int> unseen;
  std::error_code ignored;
  for (int rank = 0; rank < launch.size; ++rank)
    (rank == launch.rank || fs::exists(marker_of(rank), ignored) ? here : unseen).push_back(rank);
  const int local_size = launch.local_size.value_or(0);
  // The first rank of a host that lacks a rank knows the most, so it reports first. Its exit ends the rest.
  if (here.front() != launch.rank) std::this_thread::sleep_for(kReportDelay);
  if (std::ssize(here) >= local_size) std::this_thread::sleep_for(kReportDelay / 2);
  std::string who = fmt::format("{} has {} of its {}; not seen there: rank {}", host_name(), here.size(),
                                local_size, fmt::join(unseen, ", "));
  if (local_size == launch.size)
    who = fmt::format("never arrived on {}: rank {}", host_name(), fmt::join(unseen, ", "));
  if (marker_of(0).empty() || local_size == 0)
    who = fmt::format("rank {} on {} has waited", launch.rank, host_name());
  exit_now(ExitCode::kRankLost, fmt::format("not all ranks joined within {:g} s (--collective_timeout); {}",
                                            timeout.count(), who));
}

void use_interface(const std::string& name) {
  if (std::ranges::count(network_interfaces(), name, &Interface::name) == 0) {
    throw bad_input("--network_interface: {} has no interface '{}' that is up; it has {}", host_name(), name,
                    describe_interfaces());
  }
  ::setenv("OMPI_MCA_btl_tcp_if_include", name.c_str(), 1);
  ::setenv("UCX_NET_DEVICES", ucx_device_of(name).c_str(), /*overwrite=*/0);
  ::setenv("NCCL_SOCKET_IFNAME", ("=" + name).c_str(), 1);
}

}  // namespace

std::unique_ptr<World> join_job(const JoinSettings& settings) {
  const Launch launch = launch_from_environment().value_or(Launch{});
  // A rank that is still starting must not outlive the daemon that would have ended it.
  if (launch.launcher == "mpirun" || environment_value("MPI_LOCALNRANKS")) ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (!settings.network_interface.empty()) use_interface(settings.network_interface);
  std::ofstream(marker_of(launch.rank)).close();

  const Seconds timeout = settings.timeout;
  auto alarm = std::make_unique<Alarm>(timeout, [&] { report_absence(launch, timeout); });
  return std::make_unique<World>(settings.shared_memory, [&] {
    alarm = std::make_unique<Alarm>(std::min(timeout, kFirstContactTime), [&] {
      exit_now(
          ExitCode::kRankLost,
          fmt::format("rank {} on {}: all ranks started, but MPI can't reach them over the interfaces {}; "
                      "name the right one with --network-interface",
                      launch.rank, host_name(), describe_interfaces()));
    });
  });
}

}  // namespace lockstep
