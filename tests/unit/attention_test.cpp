#include "worker/kernels/attention.h"

#include <ATen/ops/eye.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "unit/against_libtorch.h"

namespace lockstep {
namespace {

void seed_dropout(std::uint64_t seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(seed);
}

class OwnAttention : public AgainstLibTorch {
 protected:
  // None; padding; a sliding window, in which some queries see nothing; scattered; a bias; and one that hides
  // keys.
  at::Tensor any_mask(const Shape& scores, int kind) {
    const Shape shape{coin() ? 1 : scores[0], coin() ? 1 : scores[1], kind == 1 ? 1 : scores[2], scores[3]};
    const at::Tensor all = noise(shape).fill_(1).to(at::kBool);
    switch (kind) {
      case 0: return {};
      case 1: return all.cumsum(3) <= any(1, scores[3]);
      case 2: return all.tril(any(-2, 2)).triu(-any(3, 99));
      case 3: return strided_noise(shape) > 0;
      case 4: return strided_noise(shape);
      default: return noise(shape).masked_fill(~all.tril(), -INFINITY);
    }
  }
};

TEST_P(OwnAttention, EqualsLibTorchs) {
  for (int trial = 0; trial < 72; ++trial) {
    const std::int64_t most = trial % 7 == 0 ? 600 : 70;
    const std::int64_t batch = any(1, 2);
    const std::int64_t groups = any(1, 2);
    const std::int64_t size = any(1, 70);
    const Shape scores{batch, groups * any(1, 3), any(1, most), any(1, most)};
    const at::Tensor mask = any_mask(scores, trial % 6);
    const bool causal = !mask.defined() && coin();
    const std::optional<double> scale = coin() ? std::optional(0.2) : std::nullopt;
    compare(
        [&](const Tensors& t) { return attend({{t[0], t[1], t[2]}, t[3], 0, causal, scale}); },
        [&](const Tensors& t) {
          return at::scaled_dot_product_attention(t[0], t[1], t[2],
                                                  t[3].defined() ? std::optional(t[3]) : std::nullopt, 0,
                                                  causal, scale, /*enable_gqa=*/true);
        },
        {strided_noise({batch, scores[1], scores[2], size}), strided_noise({batch, groups, scores[3], size}),
         strided_noise({batch, groups, scores[3], any(1, 70)}), mask},
        /*freezes=*/true);
  }
}

TEST_P(OwnAttention, TakesQueriesKeysAndValuesAsOneTensor) {
  for (int trial = 0; trial < 15; ++trial) {
    const bool causal = coin();
    compare([&](const Tensors& t) { return attend({.operands = t, .causal = causal}); },
            [&](const Tensors& t) {
              return at::scaled_dot_product_attention(t[0][0], t[0][1], t[0][2], {}, 0, causal);
            },
            {strided_noise({3, any(1, 2), any(1, 3), any(1, 120), any(1, 40)})});
  }
}

// With the identity for values, the result shows the mask, and LibTorch can then be given the same one.
TEST_P(OwnAttention, DropsTheSameWeightsInBackward) {
  const Tensors qkv{noise({2, 4, 60, 8}), noise({2, 2, 300, 8}), noise({2, 2, 300, 5})};
  const auto ours = [](const Tensors& t) {
    seed_dropout(3);
    return attend({.operands = t, .dropout = 0.25});
  };
  const at::Tensor kept = ours({qkv[0], qkv[1], at::eye(300, at::kDouble).expand({2, 2, -1, -1})}) > 0;
  EXPECT_NEAR(kept.to(at::kDouble).mean().item<double>(), 0.75, 0.005);
  for (const int axis : {0, 1, 2, 3})
    EXPECT_NEAR((kept == kept.roll(1, axis)).to(at::kDouble).mean().item<double>(), 0.625, 0.005) << axis;
  compare(
      ours,
      [&](const Tensors& t) {
        const at::Tensor weights =
            (t[0].matmul(t[1].repeat_interleave(2, 1).mT()) / std::sqrt(8)).softmax(-1);
        return (weights * kept / 0.75).matmul(t[2].repeat_interleave(2, 1));
      },
      qkv);
}

TEST_P(OwnAttention, NanReachesTheQueriesThatSeeIt) {
  const Tensors qkv{noise({1, 1, 99, 8}).to(at::kFloat), noise({1, 1, 99, 8}).to(at::kFloat),
                    noise({1, 1, 99, 8}).to(at::kFloat)};
  qkv[1][0][0][60][2].fill_(NAN);
  const at::Tensor is_nan = attend({.operands = qkv, .causal = true}).isnan()[0][0];
  EXPECT_FALSE(is_nan.slice(0, 0, 60).any().item<bool>());
  EXPECT_TRUE(is_nan.slice(0, 60).all().item<bool>());
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, OwnAttention, OwnAttention::instruction_sets(),
                         OwnAttention::name_of);

}  // namespace
}  // namespace lockstep
