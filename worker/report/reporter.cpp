#include "worker/report/reporter.h"

#include <nlohmann/json.hpp>

#include <cctype>
#include <functional>

#include "base/log.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr double kSmoothing = 0.4;  // the weight of the past
constexpr std::string_view kTimingHeader = ",epoch,epoch_start,epoch_stop,num_samples\n";

// A last line without its end was torn by a kill, and goes too. Returns how many lines stay.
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

OutputFile open_metrics(const fs::path& folder, const std::optional<LogCut>& cut) {
  make_folder(folder);
  const fs::path path = folder / "metrics.jsonl";
  if (cut) {
    keep_lines(path, "", [&](const std::string& line) {
      auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
      return json.is_object() && json["step"].is_number_integer() &&
             cut->keeps(json["step"], json["event"] == "eval");
    });
  }
  return OutputFile::append_to(path);
}

}  // namespace

Reporter::Reporter(const TrainerConfig& config, const std::optional<LogCut>& cut, RunExtent extent)
    : folder_(config.model_dir()),
      log_steps_(config.log_steps()),
      extent_(extent),
      metrics_(open_metrics(folder_, cut)),
      tensorboard_(folder_ / "tensorboard", cut),
      console_(extent) {
  if (!cut) return;
  timing_rows_ = keep_lines(folder_ / "timing.csv", kTimingHeader, [&](const std::string& line) {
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
  for (Tally* tally : {&window_, &overall_}) *tally = {tally->samples + record.samples, tally->time + took};

  const bool last = record.step == extent_.last_step;
  if (record.samples > 0 && (record.step % log_steps_ == 0 || last)) log_step(record);
  if (record.ends_epoch || last) log_epoch(record.epoch);
  console_.show_progress(record, took);
}

void Reporter::log_step(const StepRecord& record) {
  const double rate = std::exchange(window_, {}).rate();
  const double smoothed = smoothed_rate_.emplace(std::lerp(rate, smoothed_rate_.value_or(rate), kSmoothing));
  console_.log_step(record, smoothed, overall_.rate());
  const nlohmann::ordered_json line{{"event", "train"},    {"step", record.step}, {"epoch", record.epoch},
                                    {"loss", record.loss}, {"lr", record.lr},     {"rate", rate},
                                    {"time", unix_time()}};
  metrics_.write(line.dump() + "\n");
  tensorboard_.write(record.step, {{"Loss/train", record.loss},
                                   {"LearningRate", record.lr},
                                   {"examples/sec", rate},
                                   {"average_examples/sec", overall_.rate()}});
}

void Reporter::log_epoch(std::int64_t epoch) {
  OutputFile::append_to(folder_ / "timing.csv")
      .write(fmt::format("{},{},{:.6f},{:.6f},{}\n", timing_rows_++, epoch, epoch_start_, unix_time(),
                         std::exchange(epoch_samples_, 0)));
}

void Reporter::evaluated(std::int64_t step, const Evaluation& evaluation) {
  log::info("step {}  {}", step, evaluation.summary);
  nlohmann::ordered_json line{{"event", "eval"}, {"step", step}};
  std::vector<Scalar> scalars;
  for (const auto& [name, value] : evaluation.metrics) {
    std::visit([&](auto number) { line[name] = number; }, value);
    if (const auto* real = std::get_if<double>(&value)) {
      scalars.emplace_back(
          fmt::format("{:c}{}{}", std::toupper(name.front()), name.substr(1), kEvaluationTagSuffix), *real);
    }
  }
  line["time"] = unix_time();
  metrics_.write(line.dump() + "\n");
  tensorboard_.write(step, scalars);
  restart_clock();
}

}  // namespace lockstep
