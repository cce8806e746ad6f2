#include "loader/batch_plan.h"

#include <initializer_list>

namespace lockstep {

std::vector<Range> BatchPlan::micro_batches(std::int64_t global_size, std::int64_t rows) const {
  std::vector<Range> bounds(divide_up(divide_up(global_size, ranks), most_rows()));
  for (std::int64_t i = 0; i < std::ssize(bounds); ++i) bounds[i] = share_of(rows, std::ssize(bounds), i);
  return bounds;
}

bool BatchPlan::has_single_sample_pass(const SampleOrder& order, Cursor start, bool pooled) const {
  const auto last_batch_from = [&](Cursor cursor) {
    return order.batch_size({0, cursor.position + ((order.steps_left(cursor) - 1) * order.global_batch)});
  };
  for (const std::int64_t size : {order.batch_size({}), last_batch_from({}), last_batch_from(start)}) {
    std::vector<std::int64_t> totals(micro_batches(size, 0).size());
    for (int rank = 0; rank < ranks; ++rank) {
      for (std::size_t pass = 0; const Range rows : micro_batches(size, share_of(size, ranks, rank).size)) {
        if (rows.size == 1 && !pooled) return true;
        totals[pass++] += rows.size;
      }
    }
    if (std::ranges::count(totals, 1) > 0) return true;
  }
  return false;
}

}  // namespace lockstep
