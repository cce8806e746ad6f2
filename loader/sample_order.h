#pragma once

#include <algorithm>
#include <cstdint>

namespace lockstep {

struct Range {
  std::int64_t begin = 0;
  std::int64_t size = 0;
};

// Cuts `total` items into `pieces` contiguous ranges, the longer ones first, and returns range `index`.
Range share_of(std::int64_t total, std::int64_t pieces, std::int64_t index);

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// This stands for the size of a stream, and for a run's last step until that is known.
constexpr std::int64_t kUnknownCount = std::int64_t{1} << 52;

// A Cursor is the position at which a global batch begins.
struct Cursor {
  std::int64_t epoch = 0;
  std::int64_t position = 0;
};

// A SampleOrder says which samples make up each step. It does not depend on the number of ranks.
struct SampleOrder {
  std::int64_t samples;
  std::int64_t global_batch;
  std::int64_t seed = 0;
  bool shuffle = false;
  bool drop_last = false;
  std::int64_t most_steps = 0;  // steps per epoch; 0 for no limit

  // A stream's batches have no ids, and only its reader knows where an epoch ends.
  bool is_stream() const { return samples == kUnknownCount; }
  std::int64_t id_at(std::int64_t epoch, std::int64_t position) const;
  std::int64_t batch_size(Cursor cursor) const;
  Cursor next(Cursor cursor) const;
  // Returns `cursor`, or the next epoch's start if no step is left, as after a change of data or batch size.
  Cursor usable(Cursor cursor) const { return steps_left(cursor) > 0 ? cursor : Cursor{cursor.epoch + 1, 0}; }
  // Returns the number of steps from `cursor` to the end of its epoch.
  std::int64_t steps_left(Cursor cursor) const;
  std::int64_t steps_per_epoch() const { return steps_left({}); }
  std::int64_t samples_per_epoch() const { return std::min(steps_per_epoch() * global_batch, samples); }
};

}  // namespace lockstep
