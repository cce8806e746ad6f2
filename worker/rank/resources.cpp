#include "worker/rank/resources.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/AutogradState.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/device/cores.h"
#include "worker/device/placement.h"
#include "worker/device/rdma.h"

namespace lockstep {
namespace {

// NCCL_HOSTID is how NCCL is told that ranks are on different hosts, which lets tests share one GPU.
std::vector<Claim> gather_claims(Communicator& host, const Gpu& gpu) {
  const auto hosts = gather_texts(host, environment_value("NCCL_HOSTID").value_or(host_name()));
  const auto gpus = gather_texts(host, gpu.uuid);
  std::vector<Claim> claims(host.size());
  for (std::size_t rank = 0; rank < claims.size(); ++rank) claims[rank] = {hosts[rank], gpus[rank]};
  return claims;
}

void check_back_end(const ResourceSettings& settings, bool on_gpu) {
  if (settings.all_reduce_alg != "auto" && (settings.all_reduce_alg == "nccl") != on_gpu) {
    throw bad_input("--all_reduce_alg {} needs --device {}", settings.all_reduce_alg,
                    on_gpu ? "cpu" : "cuda");
  }
}

int compute_threads(const ResourceSettings& settings, int cores, bool on_gpu) {
  if (settings.threads > 0) return settings.threads;
  const int asked = parse_number<int>(environment_value("OMP_NUM_THREADS").value_or("")).value_or(0);
  if (asked > 0) return asked;
  return on_gpu ? 1 : cores;
}

// Returns the address space that `ulimit -v` leaves. Past that, allocations fail even if memory is free.
double free_address_space() {
  rlimit limit{};
  ::getrlimit(RLIMIT_AS, &limit);
  const double pages = std::stod(try_read_file("/proc/self/statm").value_or("0"));
  return static_cast<double>(limit.rlim_cur) - (pages * static_cast<double>(::sysconf(_SC_PAGESIZE)));
}

void limit_memory(Device& device, double asked_mb, int ranks_on_host) {
  constexpr double kShareForTensors = 0.9;
  if (asked_mb > 0) return device.limit_memory(static_cast<std::int64_t>(asked_mb * (1 << 20)));
  if (device.is_gpu()) return;
  const double share = kShareForTensors * static_cast<double>(device.memory_bytes()) / ranks_on_host;
  device.limit_memory(static_cast<std::int64_t>(std::min(share, free_address_space())));
}

}  // namespace

RankResources bind_rank(const ResourceSettings& settings, const World& world, Communicator& host) {
  Placement placement;
  Gpu gpu;
  together(host, [&] {
    const GpuSurvey survey = settings.device == "cpu" ? GpuSurvey{} : survey_gpus();
    placement = place_rank(settings.device, survey, world.local_rank(), host_has_gpus());
    if (placement.gpu) gpu = survey.gpus[*placement.gpu];
    check_back_end(settings, placement.gpu.has_value());
  });
  if (!placement.warning.empty() && world.local_rank() == 0)
    log::warn("{}: {}", host_name(), placement.warning);
  if (placement.gpu && world.local_rank() == 0 && world.local_size() < host.size()) {
    if (const auto obstacle = rdma_obstacle())
      log::warn("{}: NCCL can't rely on this host's RDMA adapters: {}", host_name(), *obstacle);
  }
  const auto claims = gather_claims(host, gpu);
  const CoreShare share = share_cores(host, world.local_size(), settings.rebind, gpu.pci_address);

  // Virtual ranks must be deterministic. One CPU thread always is, and has more operators without the flag.
  GpuSettings gpu_settings = settings.gpu;
  gpu_settings.deterministic |= settings.slice_threads > (placement.gpu ? 0 : 1);
  RankResources resources{.cores = share.cores};
  together(host, [&] {
    check_claims(claims);
    resources.device = placement.gpu ? open_gpu(*placement.gpu, gpu_settings) : settings.open_cpu();
    limit_memory(*resources.device, settings.memory_limit_mb, world.local_size());
  });
  const int threads = compute_threads(settings, share.cores, resources.device->is_gpu());
  at::set_num_threads(settings.slice_threads > 0 ? settings.slice_threads : threads);
  if (settings.slice_threads > 0) at::set_num_interop_threads(std::max(1, threads / settings.slice_threads));
  at::globalContext().setDeterministicAlgorithms(gpu_settings.deterministic, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  // This runs backward on the calling thread even for a GPU, so that one thread issues all collectives.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);

  resources.description =
      fmt::format("{}{}, {} ({})", resources.device->where().str(), gpu.name.empty() ? "" : " " + gpu.name,
                  count_of(threads, "compute thread"), share.note);
  return resources;
}

}  // namespace lockstep
