#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

enum class Split : std::uint8_t { kTrain, kEval };

// One tensor of a sample. A batch stacks it along a new first dimension.
struct Field {
  enum class Type : std::uint8_t { kUint8, kInt64, kFloat32 };

  Type type;
  std::vector<std::int64_t> shape;

  std::size_t bytes() const {
    std::size_t total = type == Type::kUint8 ? 1 : type == Type::kFloat32 ? 4 : 8;
    for (const std::int64_t extent : shape) total *= extent;
    return total;
  }
};

struct SampleKey {
  std::int64_t id;
  std::int64_t epoch;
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
};

}  // namespace lockstep
