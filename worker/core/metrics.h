#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/names.h"
#include "loader/image/image.h"

namespace lockstep {

// A Goal says in which direction a metric improves.
enum class Goal : std::uint8_t { kUnstated, kLower, kHigher };

struct Metric {
  std::string name;
  std::variant<std::int64_t, double> value;  // An integer is a count, and gets no curve.
  Goal goal = Goal::kUnstated;

  double number() const {
    return std::visit([](auto held) { return static_cast<double>(held); }, value);
  }
};

struct Evaluation {
  std::vector<Metric> metrics;
  std::string summary;             // The log prints this summary.
  std::optional<double> accuracy;  // in percent; compared with target_accuracy
  double score = 0;                // The score ranks the members of an array, and higher is better.
  std::string main_metric;         // `score` is this metric or its negative.

  // Makes the named metric the main one. That metric must state its goal.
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

// An Example is a training sample as the model gets it, for people to look at.
struct Example {
  Picture image;
  std::optional<Picture> mask;  // The mask shows a target that covers the image.
  std::string label;
};

using Evaluations = std::vector<Evaluation>;  // indexed by member

// A StepRecord describes a finished step.
struct StepRecord {
  std::int64_t step = 0;
  std::int64_t epoch = 0;
  std::int64_t samples = 0;        // This counts all ranks' samples, and is 0 for a skipped step.
  std::int64_t epoch_samples = 0;  // The epoch has had this many samples so far.
  bool ends_epoch = false;
  bool has_user_values = false;  // The user's code has logged values, so the step has a line in any case.
  struct Member {
    double lr = 0;
    double loss = 0;
    bool frozen = false;        // A member is frozen once it has diverged.
    std::vector<Metric> parts;  // A task with several models reports each one's part of the loss.
  };
  std::vector<Member> members;
  Evaluations evaluations;  // The user's own loop has made these within the step.
};

// A LogCut says what a run's logs keep when it resumes from a checkpoint. Anything later is written again.
struct LogCut {
  std::int64_t step = 0;
  std::int64_t epoch = 0;  // This is the first epoch whose timing is not final.
  bool evaluated = false;  // The logs keep the evaluation at `step` if this is true.
  std::string last_lines;  // These lines complete a metrics.jsonl that lacks them.

  bool keeps(std::int64_t at, bool is_evaluation) const {
    return at < step || (at == step && (evaluated || !is_evaluation));
  }
};

}  // namespace lockstep
