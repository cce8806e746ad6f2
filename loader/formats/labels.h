#pragma once

#include <array>
#include <unordered_map>

#include "loader/formats/formats.h"

// From labels as any format stores them to targets. Every guess about what a label means is made here.
namespace lockstep {

// A split's labels, as text.
class Labels {
 public:
  enum class From : std::uint8_t { kTable, kFiles, kFolderNames };

  // `source` names them in messages.
  Labels(std::string source, From from) : source_(std::move(source)), from_(from) {}

  // The next `count` samples have this label. Folders are added in the order of their classes.
  void add(const std::string& text, std::int64_t count = 1);

  const std::string& source() const { return source_; }
  From from() const { return from_; }
  // Each label once, as it first appears, and each sample's place in that list.
  const std::vector<std::string>& texts() const { return texts_; }
  const std::vector<std::int32_t>& places() const { return places_; }

 private:
  std::string source_;
  From from_;
  std::vector<std::string> texts_;
  std::vector<std::int32_t> places_;
  std::unordered_map<std::string, std::int32_t> known_;  // by any spelling
};

Targets to_targets(const Labels& labels, const DataRequest& request);
// For an array with a row of numbers for each sample: a class, one-hot or multi-hot classes, or values.
Targets to_targets(const Column& values, const std::string& source, const DataRequest& request);

// For a prediction: zeros, with the classes of the weights' run or else of the training data.
Targets placeholder_targets(std::int64_t samples, const DataRequest& request);

// Training data of one class would score 100% whatever the model.
void check_several_classes(const std::string& source, const std::string& name, const DataRequest& request);

// In the order in which they are preferred.
constexpr auto kLabelNames =
    std::to_array<std::string_view>({"label", "labels", "class", "target", "targets", "category", "y"});

}  // namespace lockstep
