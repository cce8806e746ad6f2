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

// One tensor of a sample. A batch stacks it along a new first dimension. An extent of -1 varies between
// micro-batches.
struct Field {
  enum class Type : std::uint8_t { kUint8, kInt64, kFloat32, kFloat64 };

  Type type;
  std::vector<std::int64_t> shape;
  std::string name;  // A task that goes by position needs no names.

  // Whether a sample of one fits the other, whatever their names.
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
  std::int64_t batch_position = 0;  // where in the epoch its global batch begins
};

// What read() throws when one sample's file is missing or damaged, and the others may be fine.
class BadSample : public Error {
 public:
  explicit BadSample(const std::string& message) : Error(ExitCode::kBadInput, message) {}
};

// This asks for one rank's part of a global batch, as micro-batches that have shapes of their own.
struct RaggedRequest {
  std::vector<SampleKey> keys;       // These are the slices of the ranks that balance their lengths together.
  std::vector<std::int64_t> slices;  // Each slice has its size here.
  int local = 0;                     // This rank's slice has this index.
  std::vector<std::int64_t>
      micro_batches;           // Unless lengths are balanced, that slice is cut into these sizes.
  std::int64_t most_rows = 0;  // No micro-batch may have more.
  std::int64_t launch_overhead =
      0;  // A further micro-batch costs so many tokens. With 0, slices stay in order.
  // The data set calls this once, for the memory of all the fields.
  std::function<std::byte*(std::size_t bytes)> reserve;
};

struct RaggedBatch {
  std::vector<std::int64_t> rows;  // places among the request's keys
  std::vector<Field> fields;       // with the shapes that they have here
  std::vector<std::byte*> places;
};

// Samples by number.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual std::int64_t size() const = 0;
  virtual std::vector<Field> fields() const = 0;
  // Equal on two hosts, or two starts, when the samples are.
  virtual std::string fingerprint() const = 0;
  // What the fingerprint only samples or leaves out, such as the sizes and times of files. It may be slow,
  // and may differ between hosts.
  virtual void add_contents(Checksum& /*checksum*/) const {}
  // Whether read() is much more than a copy, and so deserves several threads.
  virtual bool decodes() const { return false; }

  // Fills one place per field. Called from several threads; the result may depend on `key` alone.
  virtual void read(SampleKey key, std::span<std::byte* const> places) const = 0;

  // How a data set that is best asked for several samples at once wants to be read.
  struct Batching {
    int threads;
    bool whole_micro_batches;  // since a sample's fields depend on the others', as with a collate_fn
    int balancing_ranks = 1;   // for read_ragged(): each of them reads the samples of all
  };
  virtual std::optional<Batching> batching() const { return std::nullopt; }
  // Called instead of read() if there is a batching(). Fills consecutive rows from each of `places` on.
  virtual void read_rows(std::span<const SampleKey> /*keys*/, std::span<std::byte* const> /*places*/) const {}

  // Called instead of either if the fields are ragged. Leaves out micro-batches that would be empty.
  virtual std::vector<RaggedBatch> read_ragged(const RaggedRequest& /*request*/) const { return {}; }

  // fields(), with sizes that a model can take in place of each -1: for a batch without rows.
  virtual std::vector<Field> typical_fields() const { return fields(); }

  // Whether batches usually differ in shape. If not, one with ragged fields still may, now and then.
  virtual bool shapes_vary() const { return is_ragged(fields()); }

  // The sample's file, if it is one.
  virtual std::string file_of(std::int64_t /*id*/) const { return {}; }
};

}  // namespace lockstep
