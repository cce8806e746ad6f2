#include "loader/columns.h"

#include <algorithm>

#include "base/files.h"

namespace lockstep {
namespace {

constexpr std::int64_t kFingerprintBytes = std::int64_t{64} << 20;
constexpr std::size_t kMostContentBytes = std::size_t{4} << 30;
constexpr std::size_t kContentBlockBytes = std::size_t{1} << 20;

}  // namespace

Field Column::field() const {
  Field::Type type = is_floating(values.type) ? Field::Type::kFloat32 : Field::Type::kInt64;
  if (values.type == Element::kFloat64) type = Field::Type::kFloat64;
  return {type, {values.shape.begin() + 1, values.shape.end()}, name};
}

void Column::read(std::int64_t id, std::byte* place) const {
  if (values.type == Element::kFloat64) {
    values.read_row(id, reinterpret_cast<double*>(place));
  } else if (is_floating(values.type)) {
    values.read_row(id, reinterpret_cast<float*>(place));
  } else {
    values.read_row(id, reinterpret_cast<std::int64_t*>(place));
  }
}

void Column::add_to(Checksum& checksum) const {
  if (std::ssize(values.bytes) <= kFingerprintBytes) {
    checksum.add(values.bytes);
    return;
  }
  std::vector<std::byte> row(field().bytes());
  const std::int64_t stride = (std::ssize(values.bytes) / kFingerprintBytes) + 1;
  for (std::int64_t id = 0; id < size(); id += stride) {
    read(id, row.data());
    checksum.add(bytes_of(std::span(row)));
  }
}

void Column::add_contents(Checksum& checksum) const {
  if (std::ssize(values.bytes) <= kFingerprintBytes) return;
  const std::size_t stride = (((values.bytes.size() - 1) / kMostContentBytes) + 1) * kContentBlockBytes;
  for (std::size_t at = 0; at < values.bytes.size(); at += stride)
    checksum.add(values.bytes.substr(at, kContentBlockBytes));
}

Targets class_targets(std::vector<std::int32_t> labels, std::int64_t classes,
                      std::vector<std::string> names) {
  return {{"label", array_of(Element::kInt32, std::move(labels))}, classes, std::move(names)};
}

std::vector<Field> ColumnDataset::fields() const {
  std::vector<Field> fields(columns_.size());
  std::ranges::transform(columns_, fields.begin(), &Column::field);
  return fields;
}

std::string ColumnDataset::fingerprint() const {
  Checksum checksum;
  for (const Column& column : columns_) column.add_to(checksum.add(bytes_of(std::span(column.values.shape))));
  return checksum.hex();
}

void ColumnDataset::add_contents(Checksum& checksum) const {
  for (const Column& column : columns_) column.add_contents(checksum);
}

void ColumnDataset::read(SampleKey key, std::span<std::byte* const> places) const {
  for (std::size_t i = 0; i < columns_.size(); ++i) columns_[i].read(key.id, places[i]);
}

}  // namespace lockstep
