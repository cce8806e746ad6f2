#include "worker/tasks/tag_scores.h"

#include <algorithm>

#include "base/names.h"

namespace lockstep {
namespace {

// Each tag has these three counts, and after them come the spans'.
enum Tally : std::uint8_t { kHits, kPredicted, kActual, kCounts };

bool is_in_span(const std::string& tag) { return matches(tag, "[BIESLU]-*"); }

double f1_of(std::span<const double> counts) {
  return counts[kHits] > 0 ? 200 * counts[kHits] / (counts[kPredicted] + counts[kActual]) : 0;
}

}  // namespace

TagScores::TagScores(std::vector<std::string> tags)
    : tags_(std::move(tags)),
      marks_spans_(
          std::ranges::all_of(tags_, [](const std::string& tag) { return tag == "O" || is_in_span(tag); })) {}

// A span may also begin with I-, as in CoNLL's evaluation.
std::vector<TagScores::Span> TagScores::spans_in(std::span<const std::int64_t> path) const {
  std::vector<Span> spans;
  bool open = false;
  for (std::size_t at = 0; at < path.size(); ++at) {
    const std::string_view tag = path[at] < 0 ? std::string_view("B-?") : tags_[path[at]];
    const auto starts_with_any = [&](std::string_view letters) {
      return letters.find(tag[0]) != std::string_view::npos;
    };
    if (tag != "O") {
      if (!open || starts_with_any("BSU") || spans.back().kind != tag.substr(2))
        spans.push_back({at, at, tag.substr(2)});
      ++spans.back().end;
    }
    open = starts_with_any("BI");
  }
  return spans;
}

void TagScores::count(std::span<const std::int64_t> predicted, std::span<const std::int64_t> actual,
                      std::span<double> counts) const {
  for (std::size_t at = 0; at < actual.size(); ++at) {
    ++counts[(predicted[at] * kCounts) + kPredicted];
    if (actual[at] >= 0) ++counts[(actual[at] * kCounts) + kActual];
    if (actual[at] == predicted[at]) ++counts[(actual[at] * kCounts) + kHits];
  }
  if (!marks_spans_) return;
  const std::vector<Span> wanted = spans_in(actual);
  const std::span<double> spans = counts.last(kCounts);
  spans[kActual] += static_cast<double>(wanted.size());
  for (const Span& span : spans_in(predicted)) {
    ++spans[kPredicted];
    spans[kHits] += static_cast<double>(std::ranges::count(wanted, span));
  }
}

double TagScores::correct(std::span<const double> counts) const {
  double hits = 0;
  for (std::size_t tag = 0; tag < tags_.size(); ++tag) hits += counts[(tag * kCounts) + kHits];
  return hits;
}

std::vector<Metric> TagScores::f1(std::span<const double> counts) const {
  double sum = 0;
  double occurring = 0;
  for (std::size_t tag = 0; tag < tags_.size(); ++tag) {
    const auto of_tag = counts.subspan(tag * kCounts, kCounts);
    sum += f1_of(of_tag);
    if (of_tag[kPredicted] + of_tag[kActual] > 0) ++occurring;
  }
  std::vector<Metric> metrics{{"f1", sum / occurring, Goal::kHigher}};
  if (marks_spans_) metrics.push_back({"span_f1", f1_of(counts.last(kCounts)), Goal::kHigher});
  return metrics;
}

}  // namespace lockstep
