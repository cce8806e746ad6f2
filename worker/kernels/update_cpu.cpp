#include <ATen/Parallel.h>

#include <array>

#include "base/vectorised.h"
#include "worker/kernels/update_math.h"

namespace lockstep {
namespace {

constexpr std::int64_t kBlocksPerThread = 8;

template <typename T>
[[gnu::always_inline]] inline T sum_of_lanes(std::array<T, kLanes>& lanes) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

template <typename T>
LOCKSTEP_PORTABLE double squares_of(const T* values, std::int32_t length) {
  std::array<T, kLanes> lanes{};
  const T* const end = values + length;
  for (; end - values >= kLanes; values += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[lane] * values[lane];
  }
  for (int lane = 0; lane < end - values; ++lane) lanes[lane] += values[lane] * values[lane];
  return sum_of_lanes(lanes);
}

LOCKSTEP_VECTORISED double block_squares(Dtype dtype, const void* values, Block block) {
  return dtype == Dtype::kFloat64
             ? squares_of(static_cast<const double*>(values) + block.offset, block.length)
             : squares_of(static_cast<const float*>(values) + block.offset, block.length);
}

LOCKSTEP_VECTORISED void update_one(const UpdateArgs& args, Block block) {
  args.dtype == Dtype::kFloat64 ? update_block<double>(args, block, 0, 1)
                                : update_block<float>(args, block, 0, 1);
}

template <typename T>
void decide_and_count(const CheckStepArgs& args) {
  for (int member = 0; member < args.members; ++member) {
    std::array<double, kLanes> lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane_squares(args, member, lane);
    check_step<T>(args, member, sum_of_lanes(lanes));
  }
  for (std::int64_t tensor = 0; tensor < args.tensor_count; ++tensor) {
    if (is_updated<T>(args, tensor)) ++args.steps[tensor];
  }
}

template <typename Function>
void for_each_block(Blocks blocks, const Function& function) {
  at::parallel_for(0, blocks.count, kBlocksPerThread, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) function(i);
  });
}

}  // namespace

UpdateKernels cpu_update_kernels() {
  return {
      .sum_squares =
          [](Dtype dtype, const void* values, Blocks blocks, double* squares, void* /*stream*/) {
            for_each_block(
                blocks, [&](std::int64_t i) { squares[i] = block_squares(dtype, values, blocks.data[i]); });
          },
      .check_step =
          [](const CheckStepArgs& args, void* /*stream*/) {
            args.dtype == Dtype::kFloat64 ? decide_and_count<double>(args) : decide_and_count<float>(args);
          },
      .update =
          [](const UpdateArgs& args, void* /*stream*/) {
            for_each_block(args.blocks, [&](std::int64_t i) { update_one(args, args.blocks.data[i]); });
          },
  };
}

}  // namespace lockstep
