#pragma once

#include <optional>
#include <string>

#include "base/array.h"
#include "base/checksum.h"
#include "loader/dataset.h"

namespace lockstep {

// One field of all samples: an array with a row for each. Integers come out as int64.
struct Column {
  std::string name;
  Array values;

  std::int64_t size() const { return values.shape.front(); }
  Field field() const;
  void read(std::int64_t id, std::byte* place) const;
  // Of a column past 64 MiB, evenly spaced rows stand for the whole.
  void add_to(Checksum& checksum) const;
  // Adds what add_to() leaves out. Of a column larger than 4 GiB, it adds 4 GiB in evenly spaced blocks.
  void add_contents(Checksum& checksum) const;
};

// What a model should learn to predict.
struct Targets {
  Column column;
  std::int64_t classes = 0;              // 0 unless the targets are class numbers
  std::vector<std::string> class_names;  // empty when the data has none
  bool multi_label = false;              // a target is a 0 or 1 for each class
  std::vector<std::int64_t> unlabelled;  // the samples that skip_labels leaves out, in order
};

Targets class_targets(std::vector<std::int32_t> labels, std::int64_t classes,
                      std::vector<std::string> names = {});

// Samples that are rows of arrays.
class ColumnDataset : public Dataset {
 public:
  explicit ColumnDataset(std::vector<Column> columns) : columns_(std::move(columns)) {}

  std::int64_t size() const override { return columns_.front().size(); }
  std::vector<Field> fields() const override;
  std::string fingerprint() const override;
  void add_contents(Checksum& checksum) const override;
  void read(SampleKey key, std::span<std::byte* const> places) const override;

 private:
  std::vector<Column> columns_;
};

}  // namespace lockstep
