#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/checksum.h"
#include "base/error.h"

namespace lockstep {

constexpr std::int32_t kMaxClasses = 1 << 24;
constexpr std::int64_t kNoTarget = -100;  // PyTorch's ignore_index

constexpr const char* kTargetField = "target";

enum class Split : std::uint8_t { kTrain, kEval };

// A Field is one tensor of a sample. A batch stacks it along a new first dimension. An extent of -1 varies
// between micro-batches.
struct Field {
  enum class Type : std::uint8_t { kUint8, kInt64, kFloat32, kFloat64 };

  Type type;
  std::vector<std::int64_t> shape;
  std::string name;  // The name may be empty if the task takes its fields by position.

  // Two fields are equal if their types and shapes are, whatever their names.
  bool operator==(const Field& other) const { return type == other.type && shape == other.shape; }
  std::size_t bytes() const {
    std::size_t total = type == Type::kUint8 ? 1 : type == Type::kFloat32 ? 4 : 8;
    for (const std::int64_t extent : shape) total *= extent;
    return total;
  }
};

inline bool is_ragged(const std::vector<Field>& fields) {
  return std::ranges::any_of(fields,
                             [](const Field& field) { return std::ranges::count(field.shape, -1) > 0; });
}

struct SampleKey {
  std::int64_t id;
  std::int64_t epoch;
  std::int64_t batch_position = 0;  // the global batch's first position in the epoch
};

// Dataset::read() throws BadSample when one sample's file is missing or damaged, and the others may be fine.
class BadSample : public Error {
 public:
  explicit BadSample(const std::string& message) : Error(ExitCode::kBadInput, message) {}
};

// A RaggedRequest asks for one rank's part of a global batch, as micro-batches with shapes of their own.
struct RaggedRequest {
  std::vector<SampleKey> keys;       // The keys cover the slices of all ranks that balance lengths together.
  std::vector<std::int64_t> slices;  // the size of each rank's slice
  int local = 0;                     // the index of this rank's slice
  std::vector<std::int64_t>
      micro_batches;                 // Without length balancing, this rank's slice is cut to these sizes.
  std::int64_t most_rows = 0;        // the most rows in one micro-batch
  std::int64_t launch_overhead = 0;  // A further micro-batch costs this many tokens. 0 turns balancing off.
  // The data set calls this once, for the memory of all the fields.
  std::function<std::byte*(std::size_t bytes)> reserve;
};

struct RaggedBatch {
  std::vector<std::int64_t> rows;  // indices into the request's keys
  std::vector<Field> fields;       // The fields have this micro-batch's shapes.
  std::vector<std::byte*> places;
};

// A Dataset gives samples by index, as a map-style PyTorch data set does.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual std::int64_t size() const = 0;
  virtual std::vector<Field> fields() const = 0;
  // Returns a digest that is equal on two hosts, or in two starts, when the samples are equal.
  virtual std::string fingerprint() const = 0;
  // Adds what the fingerprint only samples or leaves out, such as the sizes and times of files. It may be
  // slow, and its result may differ between hosts.
  virtual void add_contents(Checksum& /*checksum*/) const {}
  // Returns whether read() is much more than a copy, and so deserves several threads.
  virtual bool decodes() const { return false; }

  // Fills one place per field. Several threads call this, and the result must depend only on `key`.
  virtual void read(SampleKey key, std::span<std::byte* const> places) const = 0;

  // Batching says how to read a data set that is best asked for several samples at once.
  struct Batching {
    int threads;
    bool whole_micro_batches;  // A micro-batch is never read in parts, as a collate_fn needs.
    int balancing_ranks = 1;   // In read_ragged(), this many ranks share their samples out by length.
  };
  virtual std::optional<Batching> batching() const { return std::nullopt; }
  // Replaces read() if there is a batching(). It fills consecutive rows, starting at each of `places`.
  virtual void read_rows(std::span<const SampleKey> /*keys*/, std::span<std::byte* const> /*places*/) const {}

  // Replaces read() and read_rows() if the fields are ragged. It leaves out empty micro-batches.
  virtual std::vector<RaggedBatch> read_ragged(const RaggedRequest& /*request*/) const { return {}; }

  // Returns fields() with each -1 replaced by a size that a model can take, for a batch without rows.
  virtual std::vector<Field> typical_fields() const { return fields(); }

  // Returns whether batches usually differ in shape. With ragged fields, a few may differ anyway.
  virtual bool shapes_vary() const { return is_ragged(fields()); }

  // Returns the path of the sample's file, or an empty string if the sample is not a file.
  virtual std::string file_of(std::int64_t /*id*/) const { return {}; }
};

}  // namespace lockstep
