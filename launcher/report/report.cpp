#include "launcher/report/report.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "launcher/report/html.h"
#include "launcher/report/run_record.h"
#include "proto/members.h"
#include "proto/schema.h"

namespace lockstep {
namespace {

std::string section(std::string_view title, const std::string& content) {
  return content.empty() ? "" : fmt::format("<h2>{}</h2>\n{}", title, content);
}

std::string paragraph(const std::string& text) { return fmt::format("<p>{}</p>\n", html::escaped(text)); }

std::vector<std::string> member_names(const RunRecord& run) {
  std::vector<std::string> names(member_count(run.config));
  for (int member = 0; std::string& name : names) {
    name = fmt::format("{}: {}", member, describe_member(run.config, member));
    ++member;
  }
  return names;
}

std::string summary(const RunRecord& run) {
  std::int64_t step = 0;
  for (const auto& [name, curves] : run.training) {
    for (const Curve& curve : curves) step = std::max(step, curve.empty() ? 0 : curve.rbegin()->first);
  }
  const std::string ending = run.starts.empty() ? "" : run.starts.back().ending();
  return paragraph(fmt::format("{} for {}, with a global batch of {}. At step {}{}.",
                               run.config.task().model(), run.config.task().kind(),
                               run.config.trainer().global_batch_size(), step,
                               ending.empty() ? "" : ": " + ending));
}

std::string last_results(const RunRecord& run) {
  if (run.evaluation.empty()) return paragraph("Nothing has been evaluated.");
  const std::vector<std::string> names = member_names(run);
  html::Row heading{"step"};
  for (const auto& [metric, curves] : run.evaluation) heading.push_back(metric);
  std::vector<html::Row> rows(names.size(), html::Row(1));
  for (std::size_t member = 0; member < names.size(); ++member) {
    html::Row& row = rows[member];
    for (const auto& [metric, curves] : run.evaluation) {
      const Curve& curve = curves[member];
      if (!curve.empty()) row[0] = std::to_string(curve.rbegin()->first);
      row.push_back(curve.empty() ? "" : fmt::format("{:#.4g}", curve.rbegin()->second));
    }
    if (names.size() > 1) row.insert(row.begin(), names[member]);
  }
  if (names.size() > 1) heading.insert(heading.begin(), "member");
  return html::table(heading, rows);
}

std::string charts(const RunRecord& run) {
  std::vector<std::int64_t> restarts;
  for (std::size_t i = 1; i < run.starts.size(); ++i) restarts.push_back(run.starts[i].first_step());
  std::string figures;
  for (const auto& [metric, curves] : run.training) {
    if (metric != "lr" && metric != "rate") figures += line_chart("Training " + metric, curves, restarts);
  }
  for (const auto& [metric, curves] : run.evaluation)
    figures += line_chart("Test " + metric, curves, restarts);
  if (run.training.contains("lr")) figures += line_chart("Learning rate", run.training.at("lr"), restarts);
  if (run.training.contains("rate")) {
    Curve rate;  // All members have the same rate.
    for (const Curve& curve : run.training.at("rate")) rate.insert(curve.begin(), curve.end());
    figures += line_chart("Throughput, samples a second", {rate}, restarts);
  }
  if (figures.empty()) return "";
  return (member_count(run.config) > 1 ? html::legend(member_names(run)) : "") + "<div class=charts>" +
         figures + "</div>\n" + (restarts.empty() ? "" : paragraph("A dashed line is a restart."));
}

// Shows each rank's time by phase, summed over all starts up to each start's last checkpoint.
std::string rank_times(const RunRecord& run) {
  const std::vector<std::string> phases =
      split("loading forward backward collectives update evaluation checkpoint", " ");
  std::map<std::pair<int, std::string>, std::vector<double>> seconds;  // keyed by rank and host
  for (const Start& start : run.starts) {
    for (int number = 0; const Start::Rank& rank : start.ranks()) {
      std::vector<double>& sums = seconds.try_emplace({number++, rank.host()}, phases.size()).first->second;
      for (std::size_t i = 0; i < phases.size(); ++i)
        sums[i] += rank.seconds().contains(phases[i]) ? rank.seconds().at(phases[i]) : 0;
    }
  }
  std::string bars;
  for (const auto& [rank, parts] : seconds)
    bars += html::stacked_bar(fmt::format("rank {} on {}", rank.first, rank.second), phases, parts);
  return bars.empty()
             ? ""
             : html::legend(phases) + bars + paragraph("Collectives include waiting for the slowest rank.");
}

std::string starts(const RunRecord& run) {
  std::vector<html::Row> rows;
  for (const Start& start : run.starts) {
    std::set<std::string> hosts;
    for (const Start::Rank& rank : start.ranks()) hosts.insert(rank.host());
    const std::chrono::sys_seconds time{std::chrono::seconds(std::llround(start.time()))};
    const std::string unknown = &start == &run.starts.back() ? "running, or cut off" : "cut off";
    rows.push_back({fmt::format("{:%F %T}", time), std::to_string(start.ranks_size()),
                    fmt::format("{}", fmt::join(hosts, ", ")), std::to_string(start.first_step()),
                    std::to_string(start.last_step()), start.ending().empty() ? unknown : start.ending()});
  }
  return rows.empty()
             ? ""
             : html::table({"began (UTC)", "ranks", "hosts", "from step", "to step", "ending"}, rows);
}

std::string configuration(const RunRecord& run) {
  const Config defaults = default_config();
  std::vector<html::Row> rows;
  for (const Setting& setting : all_settings()) {
    if (setting.text(run.config) != setting.text(defaults))
      rows.push_back({setting.key(), setting.text(run.config)});
  }
  return html::table({"setting", "value, where it is not the default"}, rows) +
         fmt::format("<details><summary>All of params.yaml</summary><pre>{}</pre></details>\n",
                     html::escaped(run.params));
}

}  // namespace

std::string report_page(const fs::path& folder) {
  const RunRecord run(folder);
  const std::string classes =
      run.class_names.empty() ? "" : paragraph(fmt::format("{}", fmt::join(run.class_names, ", ")));
  return html::page(fs::canonical(folder).filename().string(),
                    summary(run) + section("Last evaluation", last_results(run)) +
                        section("Curves", charts(run)) + section("Where the time went", rank_times(run)) +
                        section("Starts", starts(run)) + section("Classes", classes) +
                        section("Configuration", configuration(run)));
}

}  // namespace lockstep
