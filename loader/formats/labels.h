#pragma once

#include <array>
#include <unordered_map>

#include "loader/formats/formats.h"

// This file turns any format's stored labels into targets. Every guess about a label's meaning is made here.
namespace lockstep {

// Holds a split's labels as text.
class Labels {
 public:
  enum class From : std::uint8_t { kTable, kFiles, kFolderNames };

  // `source` names the labels in messages.
  Labels(std::string source, From from) : source_(std::move(source)), from_(from) {}

  // The next `count` samples have this label. Folders are added in the order of their classes.
  void add(const std::string& text, std::int64_t count = 1);

  const std::string& source() const { return source_; }
  From from() const { return from_; }
  // texts() has each label once, in order of first appearance. places() has each sample's index in texts().
  const std::vector<std::string>& texts() const { return texts_; }
  const std::vector<std::int32_t>& places() const { return places_; }

 private:
  std::string source_;
  From from_;
  std::vector<std::string> texts_;
  std::vector<std::int32_t> places_;
  std::unordered_map<std::string, std::int32_t> known_;  // any spelling -> index in texts_
};

Targets to_targets(const Labels& labels, const DataRequest& request);
// Converts an array with a row of numbers for each sample: a class, one-hot or multi-hot classes, or values.
Targets to_targets(const Column& values, const std::string& source, const DataRequest& request);

// Returns zero targets for a prediction, with the classes of the weights' run or else of the training data.
Targets placeholder_targets(std::int64_t samples, const DataRequest& request);

// Reports training data of one class as ambiguous, since any model would score 100% on it.
void check_several_classes(const std::string& source, const std::string& name, const DataRequest& request);

// These are the usual names for labels, in order of preference.
constexpr auto kLabelNames =
    std::to_array<std::string_view>({"label", "labels", "class", "target", "targets", "category", "y"});

}  // namespace lockstep
