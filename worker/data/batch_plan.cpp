#include "worker/data/batch_plan.h"

#include <initializer_list>

namespace lockstep {

std::int64_t BatchPlan::micro_batches(std::int64_t global_size) const {
  return divide_up(divide_up(global_size, ranks), most_rows());
}

bool BatchPlan::has_single_sample_pass(const SampleOrder& order, Cursor start, bool pooled) const {
  const auto last_batch_from = [&](Cursor cursor) {
    return order.batch_size({0, cursor.position + ((order.steps_left(cursor) - 1) * order.global_batch)});
  };
  for (const std::int64_t size : {order.batch_size({}), last_batch_from({}), last_batch_from(start)}) {
    const std::int64_t passes = micro_batches(size);
    for (std::int64_t pass = 0; pass < passes; ++pass) {
      std::int64_t total = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        const std::int64_t samples = share_of(share_of(size, ranks, rank).size, passes, pass).size;
        if (samples == 1 && !pooled) return true;
        total += samples;
      }
      if (total == 1) return true;
    }
  }
  return false;
}

}  // namespace lockstep
