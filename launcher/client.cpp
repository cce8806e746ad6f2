#include "launcher/client.h"

#include <CLI/CLI.hpp>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "job/handle.h"
#include "job/manifest.h"
#include "job/run_folder.h"
#include "launcher/daemon.h"
#include "launcher/report/report.h"
#include "proto/json.h"

namespace lockstep {
namespace {

constexpr Seconds kAnswerTime{3};
constexpr Seconds kPollInterval{0.1};
constexpr Seconds kRestartTime{60};
// A rank straggles when its own work exceeds that of the median rank by this fraction of a step.
constexpr double kStragglerMargin = 0.2;

using Statuses = std::vector<std::optional<RankStatus>>;

JobHandle job_in(const RunFolder& folder) {
  if (!fs::exists(folder.cluster())) {
    throw bad_input("{} has no {}; give the run folder of a job that has started, on the host of its rank 0",
                    folder.root.string(), folder.cluster().filename().string());
  }
  JobHandle job{.token = std::string(trim(read_file(folder.token())))};
  if (!from_json(read_file(folder.cluster()), job.cluster))
    throw bad_input("{} is damaged", folder.cluster().string());
  return job;
}

template <typename Answers>
bool any_answer(const Answers& answers) {
  return std::ranges::any_of(answers, [](const auto& answer) { return answer.has_value(); });
}

bool is_running(const RunFolder& folder) {
  return daemon_of(folder.root) ||
         (fs::exists(folder.cluster()) && any_answer(job_in(folder).statuses(kAnswerTime)));
}

Error not_running(const RunFolder& folder) {
  return {ExitCode::kRankLost,
          fmt::format("no rank of {} answers: the job {}", folder.root.string(),
                      daemon_of(folder.root) ? "is starting or restarting"
                                             : "is not running, or listens only on another host's loopback")};
}

void wait_until(const std::function<bool()>& done, Seconds timeout, std::string_view what) {
  for (const auto began = Clock::now(); !done(); std::this_thread::sleep_for(kPollInterval)) {
    if (since(began) > timeout)
      throw Error(ExitCode::kRankLost,
                  fmt::format("the request stands, but {} within {:g} s", what, timeout.count()));
  }
}

double milliseconds(const RankStatus& status, std::initializer_list<const char*> phases) {
  double total = 0;
  for (const char* phase : phases)
    total += status.step_seconds().contains(phase) ? 1000 * status.step_seconds().at(phase) : 0;
  return total;
}

struct Cost {
  int rank;
  double loading;
  double computing;
  double waiting;

  double own() const { return loading + computing; }
};

// Time in collectives is spent waiting for others, so only loading and computing can make a rank straggle.
void point_out_straggler(std::vector<Cost> costs) {
  if (costs.size() < 2) return;
  std::ranges::sort(costs, {}, &Cost::own);
  const Cost& slowest = costs.back();
  const Cost& typical = costs[(costs.size() - 1) / 2];
  if (slowest.own() - typical.own() <= kStragglerMargin * (slowest.own() + slowest.waiting)) return;
  const bool in_loading = slowest.loading - typical.loading > slowest.computing - typical.computing;
  fmt::print("straggler: rank {} is slow in {}, {:.1f} ms a step against {:.1f}\n", slowest.rank,
             in_loading ? "loading" : "computing", in_loading ? slowest.loading : slowest.computing,
             in_loading ? typical.loading : typical.computing);
}

int show_status(const RunFolder& folder) {
  const JobHandle job = job_in(folder);
  const Statuses statuses = job.statuses(kAnswerTime);
  if (!any_answer(statuses)) throw not_running(folder);
  fmt::print("{:>4}  {:<16}{:<8}{:>9}{:>11}{:>9}{:>12}{:>9}  {:<13}{}\n", "rank", "host", "device", "step",
             "samples/s", "load ms", "compute ms", "wait ms", "phase", "last collective");
  std::vector<Cost> costs;
  for (std::size_t i = 0; const Cluster::Rank& rank : job.cluster.ranks()) {
    fmt::print("{:>4}  {:<16}{:<8}", rank.rank(), rank.host(), rank.device());
    const std::optional<RankStatus>& status = statuses[i++];
    if (!status) {
      fmt::print("no answer at {}\n", rank.address());
      continue;
    }
    const Cost& cost = costs.emplace_back(rank.rank(), milliseconds(*status, {"loading"}),
                                          milliseconds(*status, {"forward", "backward", "update"}),
                                          milliseconds(*status, {"collectives"}));
    fmt::print("{:>9}{:>11.0f}{:>9.1f}{:>12.1f}{:>9.1f}  {:<13}{}\n", status->step(), status->rate(),
               cost.loading, cost.computing, cost.waiting, status->phase(), status->last_collective());
  }
  point_out_straggler(costs);
  return costs.size() == statuses.size() ? 0 : static_cast<int>(ExitCode::kRankLost);
}

void show_logs(const RunFolder& folder, bool follow) {
  // The launcher's log has every rank's errors too, unless a later start was not detached.
  const fs::path rank_log = folder.trainer_log();
  const bool detached = daemon_of(folder.root) ||
                        (fs::exists(folder.launcher_log()) &&
                         (!fs::exists(rank_log) ||
                          fs::last_write_time(folder.launcher_log()) >= fs::last_write_time(rank_log)));
  std::ifstream file(detached ? folder.launcher_log() : rank_log);
  if (!file) throw bad_input("{} has no log", folder.root.string());
  for (bool more = true; more; file.clear()) {
    more = follow && is_running(folder);
    fmt::print("{}", std::string(std::istreambuf_iterator<char>(file), {}));
    std::fflush(stdout);
    if (more) std::this_thread::sleep_for(5 * kPollInterval);
  }
}

fs::path newest_checkpoint(const RunFolder& folder) {
  const auto found = checkpoints_in(folder.root);
  return found.empty() ? fs::path() : found.rbegin()->second;
}

std::int64_t saved_step(const RunFolder& folder) {
  const auto found = checkpoints_in(folder.root);
  return found.empty() ? 0 : found.rbegin()->first;
}

std::int64_t current_step(const RunFolder& folder) {
  std::int64_t step = 0;
  if (!fs::exists(folder.cluster())) return step;
  for (const auto& status : job_in(folder).statuses(kAnswerTime))
    step = std::max(step, status ? status->step() : 0);
  return step;
}

void require_saved(const RunFolder& folder, std::int64_t step) {
  if (saved_step(folder) < step)
    throw failure("the job ended without saving step {}; see trainrun logs {}", step, folder.root.string());
}

// Sends a request to rank 0 alone, for an action that should happen only once.
std::string ask_first_rank(const RunFolder& folder, const JobHandle& job, const http::Request& request,
                           Seconds timeout) {
  const auto answer =
      job.cluster.ranks().empty() ? std::nullopt : job.only({{0}}).ask_all(request, timeout).front();
  if (!answer) throw not_running(folder);
  return answer->body;
}

// Between two starts no rank answers, so only a long silence shows that a job has ended. If its trainrun has
// held the folder's lock, a free lock shows that at once.
void wait_for_restart(const RunFolder& folder, const JobHandle& before, bool was_owner, Seconds timeout) {
  Clock::time_point heard = Clock::now();
  const auto has_restarted = [&] {
    const JobHandle job = job_in(folder);
    const bool answers = any_answer(job.statuses(kAnswerTime));
    const bool is_alive = answers || daemon_of(folder.root) || is_locked(folder.owner_lock());
    if (is_alive) heard = Clock::now();
    if (!is_alive && (was_owner || since(heard) > kRestartTime)) throw not_running(folder);
    // The token is written before cluster.json, so either handle may mix two starts. Both parts must differ.
    return answers && job.token != before.token &&
           job.cluster.ranks(0).pid() != before.cluster.ranks(0).pid();
  };
  wait_until(has_restarted, timeout, "the job did not start again");
}

void request_resize(const RunFolder& folder, int ranks, Seconds timeout) {
  const JobHandle before = job_in(folder);
  const bool has_owner = is_locked(folder.owner_lock());
  http::Request request{"POST", "/resize"};
  if (ranks > 0) request.query["ranks"] = std::to_string(ranks);
  const std::string answer = ask_first_rank(folder, before, request, kResizeTime + kAnswerTime);
  if (answer == kResizeUnsupervised) throw bad_input("only a job under trainrun can be resized");
  if (answer == kResizeAccepted) wait_for_restart(folder, before, has_owner, timeout);
  const int now = job_in(folder).cluster.ranks_size();
  if (ranks > 0 && now != ranks)
    throw bad_input(
        "the job is running on {}, not {}; trainrun's output says why (if detached, trainrun logs {})",
        count_of(now, "rank"), ranks, folder.root.string());
  fmt::print("running on {}\n", count_of(now, "rank"));
}

void request_checkpoint(const RunFolder& folder, Seconds timeout) {
  const std::int64_t step = std::max<std::int64_t>(1, current_step(folder));
  ask_first_rank(folder, job_in(folder), {"POST", "/checkpoint"}, kAnswerTime);
  wait_until([&] { return saved_step(folder) >= step || !is_running(folder); }, timeout,
             "no checkpoint appeared");
  require_saved(folder, step);
  fmt::print("saved {}\n", newest_checkpoint(folder).string());
}

void request_stop(const RunFolder& folder, Seconds timeout) {
  const std::int64_t step = current_step(folder);
  // The supervisor gets the request if there is one, so that a job between two starts stops too.
  if (const auto daemon = daemon_of(folder.root); daemon && daemon->pid) {
    ::kill(*daemon->pid, SIGTERM);
  } else if (!any_answer(job_in(folder).ask_all({"POST", "/stop"}, kAnswerTime))) {
    throw not_running(folder);
  }
  wait_until([&] { return !is_running(folder); }, timeout, "the job did not stop");
  require_saved(folder, step);
  const fs::path checkpoint = newest_checkpoint(folder);
  fmt::print("stopped; {}\n", checkpoint.empty() ? "there is no checkpoint"
                                                 : "the same command goes on from " + checkpoint.string());
}

void capture_profile(const RunFolder& folder, double seconds, bool operators, fs::path output) {
  http::Request request{"POST", "/profile", {{"seconds", fmt::format("{}", seconds)}}};
  if (operators) request.query["operators"] = "1";
  const JobHandle job = job_in(folder);
  const auto answers = job.ask_all(request, Seconds(seconds) + (4 * kAnswerTime));
  if (!any_answer(answers))
    throw is_running(folder) ? failure("the ranks are busy with another capture") : not_running(folder);
  std::vector<std::string> events;
  for (std::size_t rank = 0; const auto& answer : answers) {
    // Each trace is a JSON array, whose brackets are cut off so that the events can be merged.
    if (answer) events.push_back(answer->body.substr(1, answer->body.size() - 2));
    if (!answer) fmt::print("rank {} gave no trace\n", rank);
    ++rank;
  }
  if (output.empty()) output = folder.root / fmt::format("profile-{:.0f}.json", unix_time() * 1000);
  write_atomically(output, merge_traces(events));
  fmt::print("wrote {}; open it in Perfetto or chrome://tracing\n", output.string());
}

void write_report(const RunFolder& folder, fs::path output) {
  if (output.empty()) output = folder.root / "report.html";
  write_atomically(output, report_page(folder.root));
  fmt::print("wrote {}\n", output.string());
}

}  // namespace

bool is_client_command(const std::string& word) {
  return std::ranges::count(split("status logs checkpoint stop resize profile report", " "), word) > 0;
}

int run_client(std::vector<std::string> arguments) {
  const std::string command = arguments.front();
  std::string root;
  std::string output;
  bool follow = false;
  bool operators = false;
  int ranks = 0;
  double seconds = 2;
  double timeout = 600;
  CLI::App app("", "trainrun " + command);
  app.add_option("RUN_FOLDER", root, "The job's --model_dir")->required();
  if (command == "logs") app.add_flag("-f,--follow", follow, "Go on until the job ends");
  if (command == "resize")
    app.add_option("RANKS", ranks,
                   "In place of -np (default: as it was started, on the hosts that answer now)")
        ->check(CLI::Range(1, 1'000'000));
  if (command == "checkpoint" || command == "stop" || command == "resize")
    app.add_option("--timeout", timeout, "Seconds to wait for it (default: 600)");
  if (command == "profile") {
    app.add_option("--seconds", seconds, "Length of the capture (default: 2)")
        ->check(CLI::Range(0.001, 60.0));
    app.add_flag("--operators", operators, "Include LibTorch's operators");
    app.add_option("-o,--output", output, "The trace file (default: in the run folder)");
  }
  if (command == "report")
    app.add_option("-o,--output", output, "The page (default: RUN_FOLDER/report.html)");
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend() - 1));
  } catch (const CLI::CallForHelp& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    throw bad_input("{}; see trainrun {} --help", error.what(), command);
  }

  const RunFolder folder{root};
  if (command == "status") return show_status(folder);
  if (command == "logs") show_logs(folder, follow);
  if (command == "report") write_report(folder, output);
  if (command == "checkpoint") request_checkpoint(folder, Seconds(timeout));
  if (command == "stop") request_stop(folder, Seconds(timeout));
  if (command == "resize") request_resize(folder, ranks, Seconds(timeout));
  if (command == "profile") capture_profile(folder, seconds, operators, output);
  return 0;
}

}  // namespace lockstep
