#include "worker/report/ranking.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "job/run_folder.h"
#include "proto/members.h"

namespace lockstep {
namespace {

using Member = RunState::Member;

std::string cell(const Member& member, const std::string& metric, double unit = 1) {
  const auto found = member.metrics().find(metric);
  return found == member.metrics().end() ? "" : fmt::format("{:.10g}", found->second / unit);
}

std::string outcome_of(const Member& member, const std::string& monitored) {
  if (member.has_diverged_step()) return fmt::format("diverged at step {}", member.diverged_step());
  std::vector<std::string> parts;
  const std::string main = monitored.empty() ? "accuracy" : monitored;
  for (const std::string& metric : {main, std::string(main == "loss" ? "accuracy" : "loss")}) {
    if (member.metrics().contains(metric))
      parts.push_back(fmt::format("{} {:#.4g}", metric, member.metrics().at(metric)));
  }
  return parts.empty() ? "not evaluated" : fmt::format("{}", fmt::join(parts, "  "));
}

// Visits the lines of metrics.jsonl about the members' training, in which each step stands once.
void for_each_loss(const Config& config, int members,
                   const std::function<void(int member, const nlohmann::json& line)>& visit) {
  for (const std::string& line :
       split(try_read_file(RunFolder{config.trainer().model_dir()}.metrics()).value_or(""), "\n")) {
    auto json = parse_json_or_null(line);
    if (json.is_object() && json["event"] == "train" && json["member"].is_number_unsigned() &&
        json["member"] < members && json.contains("loss") && json.contains("step"))
      visit(json["member"], json);
  }
}

void log_table(const Config& config, const RunState& state) {
  log::info("place  member  {:<30}  settings", "result");
  for (int place = 0; const int index : rank_members(config, state))
    log::info("{:>5}  {:>6}  {:<30}  {}", ++place, index,
              outcome_of(state.members(index), monitored_metric_name(state)), describe_member(config, index));
}

std::string evaluation_table(const Config& config, const RunState& state) {
  std::string text = ",acc:top1,acc:top5,loss,diverged_step,settings\n";
  for (int index = 0; const Member& member : state.members()) {
    text += fmt::format("{},{},{},{},{},{}\n", index, cell(member, "accuracy", 100),
                        cell(member, "top5_accuracy", 100), cell(member, "loss"),
                        member.has_diverged_step() ? std::to_string(member.diverged_step()) : "",
                        describe_member(config, index));
    ++index;
  }
  return text;
}

// Builds the table from metrics.jsonl, which has each step once however often the run was resumed.
std::string convergence_table(const Config& config, int members) {
  const TrainerConfig& trainer = config.trainer();
  const bool rates_differ = std::ssize(std::set(trainer.lr().begin(), trainer.lr().end())) == members;
  std::string text;
  for (int member = 0; member < members; ++member)
    text += rates_differ ? fmt::format(",{}", trainer.lr(member))
                         : fmt::format(",{}: {}", member, describe_member(config, member));

  std::map<std::int64_t, std::vector<std::string>> rows;
  for_each_loss(config, members, [&](int member, const nlohmann::json& line) {
    rows.try_emplace(line["step"], members).first->second[member] = line["loss"].dump();
  });
  for (const auto& [step, losses] : rows) text += fmt::format("\n{},{}", step, fmt::join(losses, ","));
  return text + "\n";
}

}  // namespace

std::vector<int> rank_members(const Config& config, const RunState& state) {
  std::vector<double> last_losses(state.members_size(), INFINITY);
  for_each_loss(config, state.members_size(), [&](int member, const nlohmann::json& line) {
    last_losses[member] = line["loss"].is_number() ? line["loss"].get<double>() : INFINITY;
  });
  std::vector<int> order(state.members_size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) {
    const Member& member = state.members(index);
    return std::tuple(!member.has_diverged_step(), standing_of(member),
                      member.has_score() ? 0 : -last_losses[index]);
  });
  return order;
}

void report_members(const Config& config, const RunState& state) {
  const fs::path folder = config.trainer().model_dir();
  log_table(config, state);
  write_atomically(folder / "eval.csv", evaluation_table(config, state));
  write_atomically(folder / "convergence.csv", convergence_table(config, state.members_size()));
}

}  // namespace lockstep
