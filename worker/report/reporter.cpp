#include "worker/report/reporter.h"

#include <cctype>
#include <functional>

#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "job/events.h"
#include "loader/image/decode.h"
#include "proto/members.h"

namespace lockstep {
namespace {

constexpr double kSmoothing = 0.4;  // This is the weight of the past in the smoothed rate.
constexpr std::string_view kTimingHeader = ",epoch,epoch_start,epoch_stop,num_samples\n";

// Keeps the lines that pass `keep`, and returns their count. A last line that a kill has torn is dropped.
std::int64_t keep_lines(const fs::path& path, std::string_view header,
                        const std::function<bool(const std::string&)>& keep) {
  const std::string before = fs::exists(path) ? read_file(path) : "";
  std::string after(header);
  std::int64_t count = 0;
  for (const std::string& line : split(std::string_view(before).substr(0, before.rfind('\n') + 1), "\n")) {
    if (!keep(line)) continue;
    after.append(line).push_back('\n');
    ++count;
  }
  if (after != before) write_atomically(path, after);
  return count;
}

void append_metrics(OutputFile& file, std::string_view lines) {
  file.write(lines);
  tell_caller(LauncherEvent::METRICS, lines);
}

OutputFile open_metrics(const RunFolder& folder, const std::optional<LogCut>& cut) {
  make_folder(folder.root);
  const fs::path path = folder.metrics();
  if (!cut) return OutputFile::append_to(path);
  std::int64_t last_logged = 0;
  keep_lines(path, "", [&](const std::string& line) {
    auto json = parse_json_or_null(line);
    const bool stays = json.is_object() && json["step"].is_number_integer() &&
                       cut->keeps(json["step"], json["event"] == "eval");
    if (stays) last_logged = json["step"];
    return stays;
  });
  OutputFile file = OutputFile::append_to(path);
  for (const std::string& line : split(cut->last_lines, "\n")) {
    if (auto json = parse_json_or_null(line); json.is_object() && json["step"] > last_logged)
      append_metrics(file, line + "\n");
  }
  return file;
}

void add_metrics(const std::vector<Metric>& metrics, nlohmann::ordered_json& line) {
  for (const Metric& metric : metrics)
    std::visit([&](auto number) { line[metric.name] = number; }, metric.value);
}

void add_scalars(const std::vector<Metric>& metrics, std::string_view tag_suffix,
                 std::vector<Scalar>& scalars) {
  for (const Metric& metric : metrics) {
    std::string tag = metric.name;
    tag[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(tag[0])));
    if (const auto* real = std::get_if<double>(&metric.value))
      scalars.emplace_back(tag.append(tag_suffix), *real);
  }
}

}  // namespace

std::string train_lines(const StepRecord& record, double rate) {
  std::string lines;
  for (std::size_t index = 0; index < record.members.size(); ++index) {
    const auto& [lr, loss, frozen, parts] = record.members[index];
    if (frozen) continue;
    nlohmann::ordered_json line{
        {"event", "train"}, {"step", record.step}, {"epoch", record.epoch}, {"loss", loss},
        {"lr", lr},         {"rate", rate},        {"time", unix_time()}};
    if (record.members.size() > 1) line["member"] = index;
    add_metrics(parts, line);
    lines += line.dump() + "\n";
  }
  return lines;
}

bool is_logged(const StepRecord& record, std::int64_t log_steps, std::int64_t last_step) {
  return record.samples > 0 &&
         (record.step % log_steps == 0 || record.step == last_step || record.has_user_values);
}

Reporter::Reporter(const ReportSettings& settings, const std::optional<LogCut>& cut, RunExtent extent)
    : folder_(settings.folder),
      log_steps_(settings.log_steps),
      extent_(extent),
      metrics_(open_metrics(folder_, cut)) {
  const fs::path board = folder_.tensorboard();
  for (int member = 0; member < settings.members; ++member)
    tensorboards_.emplace_back(settings.members == 1 ? board : board / fmt::format("member-{}", member), cut);
  if (!cut) return;
  timing_rows_ = keep_lines(folder_.timing(), kTimingHeader, [&](const std::string& line) {
    const auto cells = split(line, ",");
    return cells.size() == 5 && parse_number<std::int64_t>(cells[1]).value_or(cut->epoch) < cut->epoch;
  });
  restart_clock();
}

void Reporter::restart_clock() { last_step_end_ = Clock::now(); }

void Reporter::step_finished(const StepRecord& record) {
  const Seconds took = since(last_step_end_);
  restart_clock();
  if (epoch_samples_ == 0) epoch_start_ = unix_time() - took.count();
  epoch_samples_ += record.samples;
  const std::int64_t work =
      record.samples * std::ranges::count(record.members, false, &StepRecord::Member::frozen);
  for (Tally* tally : {&window_, &overall_}) *tally = {tally->samples + work, tally->time + took};

  if (is_logged(record, log_steps_, extent_.last_step)) log_step(record);
  if (record.ends_epoch || record.step == extent_.last_step) log_epoch(record.epoch);
  console_.show_progress(record, extent_, took);
}

void Reporter::log_step(const StepRecord& record) {
  const double rate = std::exchange(window_, {}).rate();
  const double smoothed = smoothed_rate_.emplace(std::lerp(rate, smoothed_rate_.value_or(rate), kSmoothing));
  if (record.step % log_steps_ == 0 || record.step == extent_.last_step)
    Console::log_step(record, extent_, smoothed, overall_.rate());
  for (std::size_t index = 0; index < record.members.size(); ++index) {
    const auto& [lr, loss, frozen, parts] = record.members[index];
    if (frozen) continue;
    std::vector<Scalar> scalars{{"Loss/train", loss},
                                {"LearningRate", lr},
                                {"examples/sec", rate},
                                {"average_examples/sec", overall_.rate()}};
    add_scalars(parts, "/train", scalars);
    tensorboards_[index].write(record.step, scalars);
  }
  append_metrics(metrics_, train_lines(record, rate));
}

void Reporter::log_epoch(std::int64_t epoch) {
  OutputFile::append_to(folder_.timing())
      .write(fmt::format("{},{},{:.6f},{:.6f},{}\n", timing_rows_++, epoch, epoch_start_, unix_time(),
                         std::exchange(epoch_samples_, 0)));
}

void Reporter::evaluated(const RunState& state, const Evaluations& evaluations) {
  for (int member = 0; member < std::ssize(evaluations); ++member) {
    if (!state.members(member).has_diverged_step()) log_evaluation(state.step(), member, evaluations[member]);
  }
  restart_clock();
}

void Reporter::log_evaluation(std::int64_t step, int member, const Evaluation& evaluation) {
  const bool array = tensorboards_.size() > 1;
  log::info("step {}  {}{}", step, array ? fmt::format("member {}  ", member) : "", evaluation.summary);
  nlohmann::ordered_json line{{"event", "eval"}, {"step", step}};
  if (array) line["member"] = member;
  std::vector<Scalar> scalars;
  add_metrics(evaluation.metrics, line);
  add_scalars(evaluation.metrics, kEvaluationTagSuffix, scalars);
  line["time"] = unix_time();
  append_metrics(metrics_, dump_json(line) + "\n");
  tensorboards_[member].write(step, scalars);
}

void Reporter::show(std::int64_t step, const std::vector<Picture>& pictures) {
  for (int member = 0; const auto& [shape, pixels] : pictures) {
    const std::string png = encode_png({shape, pixels.data()});
    make_folder(folder_.samples());
    write_atomically(folder_.samples() / member_file(checkpoint_name(step) + ".png", member,
                                                     static_cast<int>(pictures.size())),
                     png);
    tensorboards_[member++].write(step, "Samples", shape, png);
  }
}

}  // namespace lockstep
