#include "loader/text/windows.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "loader/sample_order.h"

namespace lockstep {
namespace {

// These shares of the tokens to predict are hidden or replaced. The rest stay as they are.
constexpr double kShareHidden = 0.8;
constexpr double kShareReplaced = 0.1;

constexpr std::int64_t kNoiseTokens = 1 << 20;

}  // namespace

TokenWindows::TokenWindows(std::vector<Column> runs, Options options)
    : runs_(std::move(runs)), options_(options) {
  for (const Column& run : runs_) {
    if (run.size() < options.length + shift()) {
      throw bad_input("{} has {} tokens, too few for a --sequence_length of {}", run.name, run.size(),
                      options.length);
    }
    first_windows_.push_back(first_windows_.back() + divide_up(run.size() - shift(), options.length));
  }
}

std::vector<Field> TokenWindows::fields() const {
  return {{Field::Type::kInt64, {options_.length}, "input_ids"},
          {Field::Type::kInt64, {options_.length}, kTargetField}};
}

std::string TokenWindows::fingerprint() const {
  Checksum checksum;
  for (const Column& run : runs_) run.add_to(checksum);
  return checksum.hex();
}

void TokenWindows::add_contents(Checksum& checksum) const {
  for (const Column& run : runs_) run.add_contents(checksum);
}

std::int64_t TokenWindows::token(const Column& run, std::int64_t at) const {
  std::int64_t id = 0;
  run.values.read_row(at, &id);
  if (id < 0 || id >= options_.vocabulary_size) {
    throw bad_input("{}: token {} is {}, but the model has {} ids; see --vocab_size", run.name, at, id,
                    options_.vocabulary_size);
  }
  return id;
}

void TokenWindows::read(SampleKey key, std::span<std::byte* const> places) const {
  const auto first = std::ranges::upper_bound(first_windows_, key.id) - 1;
  const Column& run = runs_[first - first_windows_.begin()];
  const std::int64_t length = options_.length;
  const std::int64_t wanted = (key.id - *first) * length;
  const std::int64_t begin = std::min(wanted, run.size() - shift() - length);
  const std::span inputs(reinterpret_cast<std::int64_t*>(places[0]), length);
  const std::span targets(reinterpret_cast<std::int64_t*>(places[1]), length);
  for (std::int64_t i = 0; i < length; ++i) {
    inputs[i] = token(run, begin + i);
    targets[i] = begin + i < wanted || options_.masking ? kNoTarget : token(run, begin + i + 1);
  }
  if (const auto& masking = options_.masking)
    mask(*masking, key, inputs.subspan(wanted - begin), targets.subspan(wanted - begin));
}

// The number of masked tokens is fixed, so that no sample is left without a target.
void TokenWindows::mask(const Masking& masking, SampleKey key, std::span<std::int64_t> inputs,
                        std::span<std::int64_t> targets) const {
  const Permutation place(std::ssize(inputs),
                          Random(Purpose::kTokenMask, {masking.seed, key.epoch, key.id, 0}));
  Random random(Purpose::kTokenMask, {masking.seed, key.epoch, key.id, 1});
  const auto count = std::max(1LL, std::llround(masking.fraction * static_cast<double>(inputs.size())));
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t at = place(i);
    targets[at] = inputs[at];
    const double draw = random.uniform(0, 1);
    if (draw < kShareHidden + kShareReplaced)
      inputs[at] = draw < kShareHidden ? masking.token : random.below(options_.vocabulary_size);
  }
}

std::vector<Column> noise_tokens(Split split, std::int64_t windows, const TokenWindows::Options& options) {
  Random random(Purpose::kGeneratedData, {static_cast<std::int64_t>(split)});
  const std::int64_t per_run = std::min(windows, divide_up(kNoiseTokens, options.length));
  std::vector<std::int32_t> ids((per_run * options.length) + 1);
  std::ranges::generate(ids, [&] { return random.below(options.vocabulary_size); });
  const Column whole{"noise", array_of(Element::kInt32, std::move(ids))};
  std::vector<Column> runs;
  for (; windows > 0; windows -= per_run) {
    runs.emplace_back(whole).values.shape = {(std::min(windows, per_run) * options.length) +
                                             (options.masking ? 0 : 1)};
  }
  return runs;
}

}  // namespace lockstep
