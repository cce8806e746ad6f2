#include "loader/sample_order.h"

#include <algorithm>

#include "base/random.h"

namespace lockstep {

Range share_of(std::int64_t total, std::int64_t pieces, std::int64_t index) {
  const std::int64_t shortest = total / pieces;
  const std::int64_t longer = total % pieces;
  return {(index * shortest) + std::min(index, longer), shortest + (index < longer ? 1 : 0)};
}

std::int64_t SampleOrder::id_at(std::int64_t epoch, std::int64_t position) const {
  return shuffle ? Permutation(samples, Random(Purpose::kOrder, {seed, epoch}))(position) : position;
}

std::int64_t SampleOrder::batch_size(Cursor cursor) const {
  return std::min(global_batch, samples - cursor.position);
}

Cursor SampleOrder::next(Cursor cursor) const {
  return usable({cursor.epoch, cursor.position + batch_size(cursor)});
}

std::int64_t SampleOrder::steps_left(Cursor cursor) const {
  const std::int64_t end = most_steps > 0 ? std::min(samples, most_steps * global_batch) : samples;
  const std::int64_t remaining = end - cursor.position;
  return drop_last ? remaining / global_batch : divide_up(remaining, global_batch);
}

}  // namespace lockstep
