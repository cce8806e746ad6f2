#pragma once

#include <optional>
#include <string>

#include "base/array.h"
#include "base/checksum.h"
#include "loader/dataset.h"

namespace lockstep {

// A Column holds one field of all samples, as an array with a row for each. Integers are read as int64.
struct Column {
  std::string name;
  Array values;

  std::int64_t size() const { return values.shape.front(); }
  Field field() const;
  void read(std::int64_t id, std::byte* place) const;
  // Adds the column to `checksum`. For a column larger than 64 MiB, evenly spaced rows stand for the whole.
  void add_to(Checksum& checksum) const;
  // Adds what add_to() leaves out. Of a column larger than 4 GiB, it adds 4 GiB in evenly spaced blocks.
  void add_contents(Checksum& checksum) const;
};

// Targets are what a model should learn to predict.
struct Targets {
  Column column;
  std::int64_t classes = 0;              // 0 unless the targets are class numbers
  std::vector<std::string> class_names;  // empty when the data names no classes
  bool multi_label = false;              // If true, a target is a 0 or 1 for each class.
  std::vector<std::int64_t> unlabelled;  // skip_labels leaves out these samples, listed in order.
};

Targets class_targets(std::vector<std::int32_t> labels, std::int64_t classes,
                      std::vector<std::string> names = {});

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
