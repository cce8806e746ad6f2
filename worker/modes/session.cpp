#include "worker/modes/session.h"

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/guard.h"
#include "worker/modes/modes.h"
#include "worker/rank/resources.h"
#include "worker/rank/watchdog.h"
#include "worker/train/agreement.h"

namespace lockstep {
namespace {

ResourceSettings resource_settings(const Config& config, const Registry& registry) {
  const RuntimeConfig& runtime = config.runtime();
  const TrainerConfig& trainer = config.trainer();
  return {.device = runtime.device(),
          .all_reduce_alg = runtime.all_reduce_alg(),
          .threads = static_cast<int>(runtime.num_threads()),
          .rebind = runtime.rebind(),
          .gpu = {runtime.deterministic(), runtime.tf32() == "true", runtime.tf32() != "false",
                  runtime.cudnn_autotune()},
          .open_cpu = registry.open_cpu,
          .memory_limit_mb = runtime.memory_limit_mb(),
          .slice_threads = trainer.virtual_ranks() > 0 ? static_cast<int>(trainer.slice_threads()) : 0};
}

std::set<std::string> fast_types(const Device& device, Communicator& host) {
  std::set<std::string> names;
  for (const auto& [name, type] : {std::pair("bfloat16", at::kBFloat16), std::pair("float16", at::kHalf)}) {
    if (!any_rank(host, !device.is_fast_in(type))) names.insert(name);
  }
  return names;
}

void refuse_rank_count(const Config& config, int ranks) {
  if (const std::string& strategy = config.runtime().distribution_strategy();
      ranks > 1 && !strategy.ends_with("mirrored")) {
    throw AgreedError(
        ExitCode::kBadInput,
        fmt::format("--distribution_strategy {} takes one rank, not {}; use mirrored", strategy, ranks));
  }
  if (const std::int64_t most = config.trainer().virtual_ranks(); most > 0 && ranks > most) {
    throw AgreedError(ExitCode::kBadInput, fmt::format("--virtual_ranks {} has work for at most {}, not {}",
                                                       most, count_of(most, "rank"), ranks));
  }
}

}  // namespace

// The parts are in order of dependence, so that each is destroyed before what it uses.
struct Session::Parts {
  RankResources resources;
  std::unique_ptr<Endpoint> endpoint;
  std::unique_ptr<Watchdog> watchdog;
  std::shared_ptr<Communicator> device_peers;
  std::optional<Job> job;
  std::unique_ptr<Mode> mode;
};

Session::Session(Configuration configuration, const Registry& registry, const World& world,
                 Communicator& host, Activity& activity, Requests& requests)
    : configuration_(std::move(configuration)),
      registry_(registry),
      world_(world),
      host_(host),
      activity_(activity),
      requests_(requests),
      parts_(std::make_unique<Parts>()) {}

Session::~Session() = default;

const Job& Session::open() {
  const Config& config = configuration_.values;
  Parts& parts = *parts_;
  check_settings(config);

  const RuntimeConfig& runtime = config.runtime();
  parts.resources = bind_rank(resource_settings(config, registry_), world_, host_);
  Device& device = *parts.resources.device;
  parts.endpoint = std::make_unique<Endpoint>(
      EndpointSettings{runtime.network_interface(), static_cast<int>(runtime.base_port())}, host_,
      world_.local_rank(), device.where().str(), activity_, requests_);
  parts.watchdog = std::make_unique<Watchdog>(
      WatchdogSettings{Seconds(runtime.collective_timeout()), Seconds(runtime.io_timeout())}, host_.rank(),
      *parts.endpoint, activity_);
  brief_guard(parts.endpoint->job(), host_.rank());
  parts.device_peers = device.connect(host_, host_.deadline());
  if (parts.device_peers && host_.size() > 1) {
    parts.device_peers->flag_abort_in(device.allocate_staging(sizeof(bool)));
    parts.watchdog->abort_before_saving(parts.device_peers);
  }

  const Rank rank{activity_, device, host_, parts.device_peers ? *parts.device_peers : host_,
                  parts.resources.cores};
  return parts.job.emplace(
      registry_, rank, requests_, world_.local_size(), parts.resources.description,
      [this] { publish({configuration_.values.trainer().model_dir()}); }, fast_types(device, host_));
}

ExitCode Session::run() {
  const Job& job = open();
  parts_->mode =
      find_named(registry_.modes, "mode", configuration_.values.trainer().mode()).make(configuration_, job);
  return parts_->mode->run();
}

void Session::check_settings(const Config& config) const {
  std::string local = fmt::format("version {}\n", version());
  for (const Setting& setting : all_settings()) {
    if (!setting.about().per_host()) local += fmt::format("{} {}\n", setting.key(), setting.text(config));
  }
  check_same_on_all_ranks(host_, local);
  refuse_rank_count(config, host_.size());
}

void Session::publish(const RunFolder& folder) const {
  make_folder(folder.logs());
  log::copy_to(folder.trainer_log());
  parts_->endpoint->publish(folder);
}

void Session::announce_failure() const {
  if (parts_->endpoint) parts_->endpoint->announce_failure();
}

void Session::close() {
  // NCCL can't close a communicator while a CUDA graph refers to it.
  parts_->mode.reset();
  // An orderly end needs every rank. Otherwise the destructor aborts.
  if (parts_->device_peers && !any_rank(host_, parts_->device_peers->failed())) parts_->device_peers->close();
  // mpirun ends all ranks when one exits with an error, so none may leave before rank 0 has had its say.
  any_rank(host_, false);
  parts_->watchdog.reset();
}

}  // namespace lockstep
