#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/names.h"
#include "loader/image/image.h"

namespace lockstep {

// Which way a metric is better.
enum class Goal : std::uint8_t { kUnstated, kLower, kHigher };

struct Metric {
  std::string name;
  std::variant<std::int64_t, double> value;  // integers are counts, and get no curve
  Goal goal = Goal::kUnstated;

  double number() const {
    return std::visit([](auto held) { return static_cast<double>(held); }, value);
  }
};

struct Evaluation {
  std::vector<Metric> metrics;
  std::string summary;             // for the log
  std::optional<double> accuracy;  // in percent, for target_accuracy
  double score = 0;                // ranks the members of an array; higher is better
  std::string main_metric;         // the one that `score` is, or is the negative of

  // Makes one of `metrics` the main one. It must state its goal.
  void rank_by(const std::string& name) {
    const Metric& metric = find_named(metrics, "metric", name);
    if (metric.goal == Goal::kUnstated) throw failure("the metric '{}' states no goal", name);
    score = metric.goal == Goal::kLower ? -metric.number() : metric.number();
    main_metric = name;
  }
};

struct Picture {
  ImageShape shape;
  Pixels pixels;
};

// A training sample as the model gets it, for people to look at.
struct Example {
  Picture image;
  std::optional<Picture> mask;  // a target that covers the image
  std::string label;
};

using Evaluations = std::vector<Evaluation>;  // by member

// A finished step.
struct StepRecord {
  std::int64_t step = 0;
  std::int64_t epoch = 0;
  std::int64_t samples = 0;        // over all ranks; 0 for a step that was skipped
  std::int64_t epoch_samples = 0;  // of this epoch so far
  bool ends_epoch = false;
  struct Member {
    double lr = 0;
    double loss = 0;
    bool frozen = false;        // since it diverged
    std::vector<Metric> parts;  // of the loss, if the task has several models
  };
  std::vector<Member> members;
};

// What a run's logs hold when it goes on from a checkpoint. Anything later is about to be written again.
struct LogCut {
  std::int64_t step = 0;
  std::int64_t epoch = 0;  // the first whose timing is not final
  bool evaluated = false;  // at `step`
  std::string last_lines;  // of metrics.jsonl, for where they are missing

  bool keeps(std::int64_t at, bool is_evaluation) const {
    return at < step || (at == step && (evaluated || !is_evaluation));
  }
};

}  // namespace lockstep
