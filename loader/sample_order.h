#pragma once

#include <algorithm>
#include <cstdint>

namespace lockstep {

struct Range {
  std::int64_t begin = 0;
  std::int64_t size = 0;
};

// Piece `index` of `total` things cut into `pieces` contiguous runs, the longer ones first.
Range share_of(std::int64_t total, std::int64_t pieces, std::int64_t index);

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// The first position of a global batch.
struct Cursor {
  std::int64_t epoch = 0;
  std::int64_t position = 0;
};

// Which samples make up each step. Nothing here depends on the number of ranks.
struct SampleOrder {
  std::int64_t samples;
  std::int64_t global_batch;
  std::int64_t seed = 0;
  bool shuffle = false;
  bool drop_last = false;
  std::int64_t most_steps = 0;  // of an epoch, unless 0

  std::int64_t id_at(std::int64_t epoch, std::int64_t position) const;
  std::int64_t batch_size(Cursor cursor) const;
  Cursor next(Cursor cursor) const;
  // `cursor`, or the next epoch's start if no step is left there, as after a change of data or batch.
  Cursor usable(Cursor cursor) const { return steps_left(cursor) > 0 ? cursor : Cursor{cursor.epoch + 1, 0}; }
  // Steps from `cursor` to the end of its epoch.
  std::int64_t steps_left(Cursor cursor) const;
  std::int64_t steps_per_epoch() const { return steps_left({}); }
  std::int64_t samples_per_epoch() const { return std::min(steps_per_epoch() * global_batch, samples); }
};

}  // namespace lockstep
