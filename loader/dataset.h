#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"

namespace lockstep {

constexpr std::int32_t kMaxClasses = 1 << 24;
constexpr std::int64_t kNoTarget = -100;  // PyTorch's ignore_index

constexpr const char* kTargetField = "target";

enum class Split : std::uint8_t { kTrain, kEval };

// One tensor of a sample. A batch stacks it along a new first dimension.
struct Field {
  enum class Type : std::uint8_t { kUint8, kInt64, kFloat32, kFloat64 };

  Type type;
  std::vector<std::int64_t> shape;
  std::string name;  // a task that goes by position needs none

  // Whether a sample of one fits the other, whatever their names.
  bool operator==(const Field& other) const { return type == other.type && shape == other.shape; }
  std::size_t bytes() const {
    std::size_t total = type == Type::kUint8 ? 1 : type == Type::kFloat32 ? 4 : 8;
    for (const std::int64_t extent : shape) total *= extent;
    return total;
  }
};

struct SampleKey {
  std::int64_t id;
  std::int64_t epoch;
  std::int64_t batch_position = 0;  // where in the epoch its global batch begins
};

// What read() throws when one sample's file is missing or damaged, and the others may be fine.
class BadSample : public Error {
 public:
  explicit BadSample(const std::string& message) : Error(ExitCode::kBadInput, message) {}
};

// Samples by number.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual std::int64_t size() const = 0;
  virtual std::vector<Field> fields() const = 0;
  // Equal on two hosts, or two starts, when the samples are.
  virtual std::string fingerprint() const = 0;
  // Whether read() is much more than a copy, and so deserves several threads.
  virtual bool decodes() const { return false; }

  // Fills one place per field. Called from several threads; the result may depend on `key` alone.
  virtual void read(SampleKey key, std::span<std::byte* const> places) const = 0;

  // How a data set that is best asked for several samples at once wants to be read.
  struct Batching {
    int threads;
    bool whole_micro_batches;  // since a sample's fields depend on the others', as with a collate_fn
  };
  virtual std::optional<Batching> batching() const { return std::nullopt; }
  // Called instead of read() if there is a batching(). Fills consecutive rows from each of `places` on.
  virtual void read_rows(std::span<const SampleKey> /*keys*/, std::span<std::byte* const> /*places*/) const {}

  // The sample's file, if it is one.
  virtual std::string file_of(std::int64_t /*id*/) const { return {}; }
};

}  // namespace lockstep
