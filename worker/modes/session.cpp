#include "worker/modes/session.h"

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/modes/continuous_finetuning.h"
#include "worker/modes/doctor.h"
#include "worker/modes/tune/tuner.h"
#include "worker/rank/resources.h"
#include "worker/rank/watchdog.h"
#include "worker/train/run.h"

namespace lockstep {

// In order of dependence, so that each is destroyed before what it uses.
struct Session::Parts {
  RankResources resources;
  std::unique_ptr<Endpoint> endpoint;
  std::unique_ptr<Watchdog> watchdog;
  std::unique_ptr<Communicator> device_peers;
  std::unique_ptr<Context> context;
  std::unique_ptr<Run> run;
  std::unique_ptr<Tuner> tuner;
  std::unique_ptr<ContinuousFinetuning> finetuning;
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

ExitCode Session::run() {
  const Config& config = configuration_.values;
  Parts& parts = *parts_;
  refuse_disagreement();
  if (const std::string& strategy = config.runtime().distribution_strategy();
      host_.size() > 1 && !strategy.ends_with("mirrored")) {
    throw AgreedError(ExitCode::kBadInput,
                      fmt::format("--distribution_strategy {} takes one rank, not {}; use mirrored", strategy,
                                  host_.size()));
  }
  parts.resources = bind_rank(config.runtime(), registry_, world_, host_);
  parts.endpoint = std::make_unique<Endpoint>(config.runtime(), host_, world_.local_rank(),
                                              parts.resources.device->where().str(), activity_, requests_);
  parts.watchdog = std::make_unique<Watchdog>(config.runtime(), host_.rank(), *parts.endpoint, activity_);
  parts.device_peers = parts.resources.device->connect(host_, host_.deadline());
  parts.context =
      std::make_unique<Context>(config, registry_, activity_, *parts.resources.device, host_,
                                parts.device_peers ? *parts.device_peers : host_, parts.resources.cores);

  const std::string& mode = config.trainer().mode();
  if (mode == "doctor") return examine_hosts(*parts.context, parts.resources.description);
  if (mode == "tune") {
    parts.tuner = std::make_unique<Tuner>(configuration_, *parts.context, requests_,
                                          parts.resources.description, world_.local_size());
    return parts.tuner->run([this] { publish(); });
  }
  if (mode == "continuous_train_and_eval") {
    parts.finetuning = std::make_unique<ContinuousFinetuning>(configuration_, *parts.context, requests_,
                                                              parts.resources.description);
    return parts.finetuning->run([this] { publish(); });
  }
  parts.run = std::make_unique<Run>(configuration_, *parts.context, requests_, parts.resources.description);
  if (mode == "bench_data") return parts.run->time_loader();
  if (mode == "continuous_eval") return parts.run->evaluate_continuously();
  return mode == "eval" ? parts.run->evaluate_only() : parts.run->train({[this] { publish(); }});
}

void Session::refuse_disagreement() const {
  std::string own = fmt::format("version {}\n", version());
  for (const Setting& setting : all_settings()) {
    if (!setting.about().per_host())
      own += fmt::format("{} {}\n", setting.key(), setting.text(configuration_.values));
  }
  check_same_on_all_ranks(host_, own);
}

void Session::publish() const {
  const RunFolder folder{configuration_.values.trainer().model_dir()};
  make_folder(folder.logs());
  log::copy_to(folder.trainer_log());
  parts_->endpoint->publish(folder);
}

void Session::announce_failure() const {
  if (parts_->endpoint) parts_->endpoint->announce_failure();
}

void Session::close() {
  // NCCL can't end while a CUDA graph refers to it.
  parts_->run.reset();
  parts_->tuner.reset();
  parts_->finetuning.reset();
  // An orderly end needs every rank. Otherwise the destructor aborts.
  if (parts_->device_peers && !any_rank(host_, parts_->device_peers->failed())) parts_->device_peers->close();
  // mpirun ends all ranks when one exits with an error, so none may leave before rank 0 has had its say.
  any_rank(host_, false);
  parts_->watchdog.reset();
}

}  // namespace lockstep
