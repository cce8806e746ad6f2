#pragma once

#include "loader/columns.h"

namespace lockstep {

// Cuts runs of token ids into samples of `length` inputs and as many targets. A run's last window reaches
// back to be full, and has no targets where it overlaps, so nothing is padded or dropped.
class TokenWindows : public Dataset {
 public:
  struct Masking {
    std::int64_t seed;
    double fraction;
    std::int64_t token;
  };

  struct Options {
    std::int64_t length;
    std::int64_t vocabulary_size;
    std::optional<Masking> masking;  // Without masking, the target is the next token.
  };

  TokenWindows(std::vector<Column> runs, Options options);

  std::int64_t size() const override { return first_windows_.back(); }
  std::vector<Field> fields() const override;
  std::string fingerprint() const override;
  void add_contents(Checksum& checksum) const override;
  void read(SampleKey key, std::span<std::byte* const> places) const override;

 private:
  std::int64_t shift() const { return options_.masking ? 0 : 1; }
  std::int64_t token(const Column& run, std::int64_t at) const;
  void mask(const Masking& masking, SampleKey key, std::span<std::int64_t> inputs,
            std::span<std::int64_t> targets) const;

  std::vector<Column> runs_;
  Options options_;
  std::vector<std::int64_t> first_windows_{0};  // Each run starts at this window; a last entry marks the end.
};

// Generates random ids for `windows` samples, masked or not. Runs repeat, so any count fits in memory.
std::vector<Column> noise_tokens(Split split, std::int64_t windows, const TokenWindows::Options& options);

}  // namespace lockstep
