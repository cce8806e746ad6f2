#pragma once

#include <span>
#include <string>
#include <vector>

#include "worker/core/metrics.h"

namespace lockstep {

// TagScores keeps counts that add up over sentences, for one set of tags, and derives metrics from them.
class TagScores {
 public:
  explicit TagScores(std::vector<std::string> tags);

  std::size_t size() const { return 3 * (tags_.size() + 1); }
  // Adds one sentence to size() counts. A true tag that is negative is always missed.
  void count(std::span<const std::int64_t> predicted, std::span<const std::int64_t> actual,
             std::span<double> counts) const;

  double correct(std::span<const double> counts) const;
  // Returns f1, the mean over the tags that occur, and for tags like B-PER also span_f1. Both are in percent.
  std::vector<Metric> f1(std::span<const double> counts) const;

 private:
  struct Span {
    std::size_t begin;
    std::size_t end;
    std::string_view kind;

    bool operator==(const Span&) const = default;
  };

  std::vector<Span> spans_in(std::span<const std::int64_t> path) const;

  std::vector<std::string> tags_;
  bool marks_spans_;
};

}  // namespace lockstep
