#include "base/random.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

namespace lockstep {
namespace {

constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
constexpr int kFeistelRounds = 8;
// Feistel networks over very few bits reach some orders much more often than others.
constexpr int kMinimumHalfBits = 4;

std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Returns the logarithm of a draw from Gamma(shape), by Marsaglia and Tsang's method. With a small shape, the
// draw itself would underflow.
double log_gamma_draw(Random& random, double shape) {
  const double d = shape + (2.0 / 3);  // This draws Gamma(shape + 1), which the last term corrects.
  while (true) {
    const double x = random.normal();
    const double v = std::pow(1 + (x / std::sqrt(9 * d)), 3);
    if (v > 0 && std::log(1 - random.uniform(0, 1)) < (x * x / 2) + (d * (1 - v + std::log(v))))
      return std::log(d * v) + (std::log(1 - random.uniform(0, 1)) / std::max(shape, 1e-100));
  }
}

}  // namespace

Random::Random(Purpose purpose, std::initializer_list<std::int64_t> key)
    : counter_(mix(static_cast<std::uint64_t>(purpose))) {
  for (const std::int64_t part : key) counter_ = mix(next() ^ static_cast<std::uint64_t>(part));
}

std::uint64_t Random::next() { return mix(counter_ += kGoldenRatio); }

std::int64_t Random::below(std::int64_t bound) {
  return static_cast<std::int64_t>((static_cast<__uint128_t>(next()) * bound) >> 64);
}

double Random::uniform(double low, double high) {
  return low + ((high - low) * static_cast<double>(next() >> 11) * 0x1p-53);
}

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log(1 - uniform(0, 1)));
  return radius * std::cos(uniform(0, 2 * std::numbers::pi));
}

double Random::beta(double alpha) {
  const double first = log_gamma_draw(*this, alpha);
  return 1 / (1 + std::exp(log_gamma_draw(*this, alpha) - first));
}

Permutation::Permutation(std::int64_t size, Random random)
    : size_(size),
      key_(random.next()),
      half_bits_(std::max(kMinimumHalfBits, (64 - std::countl_zero(size_ - 1) + 1) / 2)) {}

std::int64_t Permutation::operator()(std::int64_t position) const {
  const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
  auto value = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t left = value >> half_bits_;
    std::uint64_t right = value & mask;
    for (int round = 0; round < kFeistelRounds; ++round) {
      left ^= mix(key_ + (((right * kFeistelRounds) + round) * kGoldenRatio)) & mask;
      std::swap(left, right);
    }
    value = (left << half_bits_) | right;
  } while (value >= size_);
  return static_cast<std::int64_t>(value);
}

}  // namespace lockstep
