#include "worker/python/script_rank.h"

#include <pthread.h>

#include "base/alarm.h"
#include "base/log.h"
#include "collectives/exchange.h"
#include "worker/trainer/trainer.h"

namespace lockstep {
namespace {

// A rank that has failed waits this long for the others, so that what all have met is reported once.
constexpr Seconds kReportPatience{2};

bool is_failure(const Arrival& arrival) { return arrival.kind == Arrival::Kind::kFailure; }
bool is_idle(const Arrival& arrival) { return arrival.kind == Arrival::Kind::kIdle; }

// Returns whether some ranks are in one collective of the user's, and all others are free to join it.
bool idle_ranks_may_join(const std::vector<Arrival>& arrivals) {
  const auto busy = std::ranges::find_if_not(arrivals, is_idle);
  return busy != arrivals.end() && std::ranges::all_of(arrivals, [&](const Arrival& arrival) {
           return is_idle(arrival) ||
                  (arrival.kind == Arrival::Kind::kCollective && arrival.call == busy->call);
         });
}

}  // namespace

ScriptRank::ScriptRank(const Configuration& configuration, int stack_signal, std::function<void()> flush)
    : flush_(std::move(flush)),
      registry_(built_ins()),
      process_(configuration, registry_),
      progress_(process_.activity(), Seconds(configuration.values.runtime().collective_timeout()),
                stack_signal),
      job_(process_.session().open()),
      control_(process_.host().split(0)),
      host_names_(gather_texts(process_.host(), host_name())) {
  // A child of the script, such as a worker of multiprocessing, must still end on TERM.
  ::pthread_atfork(nullptr, nullptr, Requests::release_signals);
  progress_.set_patient(control_->size() == 1);
}

bool ScriptRank::has_lost_a_rank() const {
  return job_.rank.host.failed() || job_.rank.peers.failed() || job_.requests.rescue().is_asked();
}

void ScriptRank::guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (control_->failed()) job_.rank.host.give_up();
    if (!has_lost_a_rank()) throw;
    flush_();
    if (is_open_) loop().rescue(error);
    process_.die(error);
  }
}

void ScriptRank::together(const std::function<void()>& work) {
  const auto die_unless_alone = [this](const std::exception& error) {
    if (control_->size() == 1) return;
    flush_();
    process_.die(error);
  };
  try {
    guarded(work);
  } catch (const AgreedError&) {
    throw;
  } catch (const Error& error) {
    die_unless_alone(error);
    throw;
  } catch (const c10::Error& error) {
    die_unless_alone(error);
    throw;
  }
}

std::vector<Arrival> ScriptRank::meet(const Arrival& local) {
  job_.rank.activity.heartbeat().beat();
  while (true) {
    std::vector<Arrival> arrivals = gather_arrivals(*control_, local);
    if (const auto failed = std::ranges::find_if(arrivals, is_failure); failed != arrivals.end()) {
      save_unfinished_run();
      exit(std::stoi(failed->call));
    }
    if (std::ranges::count(arrivals, local.call, &Arrival::call) == control_->size()) return arrivals;
    if (!idle_ranks_may_join(arrivals)) {
      report_mismatch(arrivals);
      save_unfinished_run();
      exit(static_cast<int>(ExitCode::kBadInput));
    }
    if (is_idle(local)) return arrivals;
  }
}

void ScriptRank::fail(ExitCode code, const std::string& message) {
  const Arrival local{Arrival::Kind::kFailure, std::to_string(static_cast<int>(code)), ""};
  std::once_flag once;
  const auto report = [&, step = job_.rank.activity.step()] {
    std::call_once(once, [&] {
      log::error("rank {} on {}, step {}: {}", control_->rank(), host_name(), step, message);
    });
  };
  // The failure may have lost the run a rank, and then the report must not wait for the watchdog's.
  std::optional<Alarm> alarm(std::in_place, kReportPatience, report);
  const std::vector<Arrival> arrivals = gather_arrivals(*control_, local);
  alarm.reset();
  if (std::ranges::find_if(arrivals, is_failure) - arrivals.begin() == control_->rank()) report();
  save_unfinished_run();
}

// The rank to blame is the first one outside the majority.
void ScriptRank::report_mismatch(const std::vector<Arrival>& arrivals) const {
  const auto votes = [&](const Arrival& arrival) {
    return std::ranges::count(arrivals, arrival.call, &Arrival::call);
  };
  if (control_->rank() != 0) return;
  const auto usual = std::ranges::max_element(arrivals, {}, votes);
  const auto odd =
      std::ranges::find_if(arrivals, [&](const Arrival& arrival) { return arrival.call != usual->call; });
  log::error(
      "rank {} on {}, step {}: it has reached {}, but rank {} has reached {}; every rank must make the same "
      "calls",
      odd - arrivals.begin(), host_names_[odd - arrivals.begin()], job_.rank.activity.step(), odd->call,
      usual - arrivals.begin(), usual->call);
}

void ScriptRank::save_unfinished_run() {
  if (is_open_) loop().save_after_failure(*control_);
  any_rank(*control_, false);  // No rank may exit before the report and the save are done.
}

void ScriptRank::exit(int code) const {
  flush_();
  std::_Exit(code);
}

std::optional<ExitCode> ScriptRank::open_run(const Configuration& configuration, const Script& script) {
  process_.session().check_settings(configuration.values);
  Requests::take_signals();
  progress_.set_patient(false);
  registry_.make_python_task = [script](const Context& context) {
    return std::make_unique<ScriptTask>(context, script);
  };
  job_.publish = [this, folder = RunFolder{configuration.values.trainer().model_dir()}] {
    process_.session().publish(folder);
  };
  training_ = std::make_unique<Training>(job_);
  const std::optional<ExitCode> code = training_->open(configuration, {});
  is_open_ = true;
  return code;
}

TrainingLoop& ScriptRank::loop() const {
  if (!is_open_) throw std::logic_error("no run is open");
  return training_->loop();
}

const Run& ScriptRank::opened_run() const {
  if (!training_) throw std::logic_error("no run is open");
  return training_->opened_run();
}

void ScriptRank::close_run() {
  is_open_ = false;
  training_.reset();
  registry_.make_python_task = nullptr;
  Requests::release_signals();
  job_.requests.forget_stop();
  job_.rank.activity.enter(Phase::kStarting);
  progress_.set_patient(true);
}

void ScriptRank::leave() {
  close_run();
  control_->close();
  process_.leave();
}

}  // namespace lockstep
