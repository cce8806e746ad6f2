#pragma once

#include <cstdint>
#include <initializer_list>

namespace lockstep {

// Keeps the random numbers of different purposes apart. Stored runs depend on these values.
enum class Purpose : std::uint8_t {
  kOrder = 1,
  kAugmentation,
  kWeights,
  kDropout,
  kGeneratedData,
  kHoldOut,
  kSearch,
  kTokenMask,
  kNoise,
  kPoints,
  kTaskChoice,
  kEvaluation,
  kPhotometric,
  kPartner,
  kMixing
};

// Generates counter-based random numbers (SplitMix64). They depend on the key alone, so there is no state to
// save, and it does not matter which rank or thread asks.
class Random {
 public:
  Random(Purpose purpose, std::initializer_list<std::int64_t> key);

  std::uint64_t next();
  // Draws uniformly from [0, bound).
  std::int64_t below(std::int64_t bound);
  double uniform(double low, double high);
  // Draws from the standard normal distribution.
  double normal();
  // Draws from Beta(alpha, alpha).
  double beta(double alpha);

 private:
  std::uint64_t counter_;
};

// Permutes [0, size) randomly, with constant memory and random access. It applies a Feistel network over the
// next power of four until the result is in range.
class Permutation {
 public:
  Permutation(std::int64_t size, Random random);
  std::int64_t operator()(std::int64_t position) const;

 private:
  std::uint64_t size_;
  std::uint64_t key_;
  int half_bits_;
};

}  // namespace lockstep
