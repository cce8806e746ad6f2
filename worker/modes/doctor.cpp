#include "base/files.h"
#include "collectives/exchange.h"
#include "worker/modes/modes.h"
#include "worker/report/contact_sheet.h"
#include "worker/train/run.h"

namespace lockstep {
namespace {

constexpr std::uintmax_t kSharedMemoryPerRank = 16 << 20;  // This is the size of Open MPI's segment.
constexpr std::uintmax_t kSharedMemoryPerGpu = 128 << 20;  // NCCL advises 1 GB for eight GPUs.
constexpr std::int64_t kProbeElements = 4 << 20;
constexpr int kProbeRounds = 5;
constexpr std::int64_t kExamples = 48;

std::string check_run_folder(const fs::path& wanted) {
  fs::path folder = fs::absolute(wanted);
  while (!fs::exists(folder)) folder = folder.parent_path();
  if (!can_write_in(folder)) throw bad_input("can't write in {}", folder.string());
  return fmt::format("{} is writable, {} MiB free", folder.string(), fs::space(folder).available >> 20);
}

std::string check_shared_memory(const Rank& rank, std::int64_t local_ranks) {
  const std::uintmax_t free = fs::space("/dev/shm").available;
  const std::uintmax_t needed =
      local_ranks * (rank.device.is_gpu() ? kSharedMemoryPerGpu : kSharedMemoryPerRank);
  if (free < needed) throw bad_input("/dev/shm has {} MiB free; its ranks need {}", free >> 20, needed >> 20);
  return fmt::format("{} MiB free", free >> 20);
}

double all_reduce_bytes_per_second(const Rank& rank) {
  const at::Tensor probe = flat_zeros(rank, kProbeElements, at::kFloat);
  Clock::time_point began;
  for (int round = -1; round < kProbeRounds; ++round) {  // Round -1 sets up the connections.
    if (round == 0) began = Clock::now();
    rank.all_reduce(probe);
    rank.synchronize();
  }
  return static_cast<double>(kProbeRounds * probe.nbytes()) / since(began).count();
}

ExitCode examine_hosts(const Configuration& configuration, const Job& job) {
  const Rank& rank = job.rank;
  const std::int64_t local_ranks = std::ranges::count(gather_texts(rank.host, host_name()), host_name());
  std::string rows = fmt::format("rank {} on {}\n", rank.host.rank(), host_name());
  bool failed = false;
  const auto check = [&](std::string_view name, const std::function<std::string()>& finding) {
    try {
      rows += fmt::format("  ok      {:<15}{}\n", name, finding());
    } catch (const std::exception& error) {
      rows += fmt::format("  FAILED  {:<15}{}\n", name, first_line(error));
      failed = true;
    }
  };
  std::string data;
  check("device", [&] { return job.resources; });
  std::vector<Example> examples;
  check("data and model", [&] {
    const Run run(configuration, job);
    if (rank.host.rank() == 0) examples = run.task().examples(kExamples);
    return data = fingerprint_of(run.task().dataset(Split::kTrain));
  });
  // Only rank 0 writes, but after a restart any host may run rank 0.
  check("run folder", [&] { return check_run_folder(configuration.values.trainer().model_dir()); });
  if (!examples.empty()) {
    check("contact sheet", [&] {
      const fs::path page = RunFolder{configuration.values.trainer().model_dir()}.contact_sheet();
      write_contact_sheet(page, examples);
      return page.string();
    });
  }
  check("shared memory", [&] { return check_shared_memory(rank, local_ranks); });

  std::string report = fmt::format("{}", fmt::join(gather_texts(rank.host, rows), ""));
  if (const auto odd = odd_one_out(rank.host, data)) {
    report += fmt::format("FAILED: rank {} on {} has other data than rank {}\n", odd->rank, odd->host,
                          odd->usual_rank);
    failed = true;
  }
  if (rank.peers.size() > 1) {
    report += fmt::format("all-reduce of 16 MiB over {}: {:.2f} GB/s\n", rank.peers.name(),
                          all_reduce_bytes_per_second(rank) / 1e9);
  }
  if (rank.host.rank() == 0) fmt::print("{}", report);
  std::fflush(stdout);
  if (any_rank(rank.host, failed))
    throw AgreedError(ExitCode::kBadInput, "the hosts are not ready; see the rows marked FAILED");
  return ExitCode::kDone;
}

// Doctor checks each host for what a long run needs, measures the all-reduce, and prints a table.
class Doctor : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override { return examine_hosts(configuration_, job_); }
};

}  // namespace

Registry::ModeEntry doctor_mode() {
  return {{"doctor", "checks of each host, and a contact sheet of the data",
           "target_accuracy early_stopping_patience"},
          make_mode<Doctor>};
}

}  // namespace lockstep
