#include <ATen/ops/segment_reduce.h>
#include <ATen/ops/where.h>

#include <algorithm>

#include "base/log.h"
#include "proto/members.h"
#include "worker/optim/rules.h"
#include "worker/optim/whole_tensors.h"

namespace lockstep {
namespace {

// Each tensor's blocks follow each other, whichever member it belongs to.
std::vector<Block> blocks_by_tensor(const WholeTensors& tensors) {
  const int members = tensors.store.members();
  std::vector<Block> blocks = cut_into_blocks(tensors.store.slots(), members, tensors.buckets.measured());
  std::erase_if(blocks, [&](const Block& block) {
    return block.length == 0 ||
           !std::ranges::binary_search(tensors.slots, static_cast<std::size_t>(block.tensor / members));
  });
  std::ranges::stable_sort(blocks, {}, &Block::tensor);
  return blocks;
}

// TrustRatios scale each tensor's step to the norm of its weights. The norms are summed by blocks, as the
// gradient's is, so ranks with different thread counts still agree.
class TrustRatios {
 public:
  TrustRatios(const WholeTensors& tensors, const std::vector<Block>& blocks)
      : tensors_(tensors),
        has_decay_(tensors.has_decay.to(tensors.directions.device())),
        blocks_(blocks, tensors.directions.device()),
        block_squares_(tensors.step_scales.new_zeros({2 * blocks_.size()})),
        squares_(flat_zeros(tensors.rank, 2 * tensors.step_scales.numel(), at::kDouble)) {
    Shape lengths(tensors.step_scales.numel());
    for (const Block& block : blocks) ++lengths[block.tensor];
    lengths_ = copy_to_device(std::as_bytes(std::span(lengths)), squares_.device()).view(at::kLong).repeat(2);
  }

  void operator()() const {
    const Device& device = tensors_.rank.device;
    if (!tensors_.buckets.shards_norms()) tensors_.buckets.gather(tensors_.directions);
    auto* sums = block_squares_.data_ptr<double>();
    for (const at::Tensor& values : {tensors_.store.weights(), tensors_.directions}) {
      device.kernels().sum_squares(dtype_of(values), values.data_ptr(), {blocks_.data(), blocks_.size()},
                                   sums, device.stream());
      sums += blocks_.size();
    }
    // The checks of the safe segment_reduce would wait for the device.
    squares_.copy_(at::segment_reduce(block_squares_, "sum", lengths_, {}, {}, 0, /*unsafe=*/true, 0));
    if (tensors_.buckets.shards_norms()) tensors_.rank.all_reduce(squares_);
    const at::Tensor norms = squares_.view({2, -1}).sqrt();
    // As in timm, a tensor without weight decay takes Adam's step.
    tensors_.step_scales.copy_(at::where(norms.gt(0).all(0).logical_and(has_decay_), norms[0] / norms[1], 1));
  }

 private:
  WholeTensors tensors_;
  at::Tensor has_decay_;
  DeviceArray<Block> blocks_;
  at::Tensor block_squares_;  // [weights or directions, blocks], flattened
  at::Tensor squares_;        // [weights or directions, tensors], flattened
  at::Tensor lengths_;        // Each tensor has this many consecutive entries in block_squares_.
};

UpdateRule lamb(const TrainerConfig& config, int member) {
  return {Rule::kLamb,
          {"exp_avg", "exp_avg_sq"},
          {.beta1 = member_value(config.beta1(), member),
           .beta2 = member_value(config.beta2(), member),
           .eps = eps_of(config, member, 1e-6)}};
}

}  // namespace

OptimizerEntry lamb_optimizer() {
  return {
      {"lamb", "AdamW, with each tensor's step scaled to its norm; for large batches", "beta1 beta2 eps"},
      lamb,
      [](const Config&, const WholeTensors& tensors) {
        if (tensors.rank.host.rank() == 0 && !tensors.has_decay.any().item<bool>())
          log::warn("without --weight_decay, LAMB takes Adam's steps, as timm's does; its default is 0.01");
        return TrustRatios(tensors, blocks_by_tensor(tensors));
      }};
}

}  // namespace lockstep
