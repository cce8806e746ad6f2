// Lockstep's kernels against LibTorch's in float64, on every instruction set that this processor has.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>

#include "base/random.h"
#include "loader/dataset.h"
#include "worker/compile/own_kernels.h"
#include "worker/graph/builder.h"
#include "worker/kernels/convolution.h"
#include "worker/kernels/cross_entropy.h"
#include "worker/kernels/skinny_linear.h"
#include "worker/tasks/measures.h"

namespace lockstep {
namespace {

using Kernel = std::function<at::Tensor(const Convolution&)>;

class Kernels : public ::testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  std::int64_t any(std::int64_t low, std::int64_t high) { return low + random.below(high - low + 1); }
  at::MemoryFormat any_format() {
    return any(0, 1) == 1 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  }
  at::Tensor noise(at::IntArrayRef shape) {
    const at::Tensor values = at::randn(shape, generator, at::kFloat).to(at::kDouble);
    return shape.size() == 4 ? values.contiguous(any_format()) : values;
  }

  // The result, and the gradients of the input, the weight and the bias.
  static Tensors run(const Kernel& kernel, Convolution c, const at::Tensor& gradient, at::ScalarType type) {
    Tensors leaves;
    for (at::Tensor* tensor : {&c.input, &c.weight, &c.bias}) {
      if (tensor->defined()) leaves.push_back(*tensor = tensor->to(type).clone().requires_grad_());
    }
    Tensors results{kernel(c)};
    results[0].backward(gradient.to(type));
    for (const at::Tensor& leaf : leaves) results.push_back(leaf.grad());
    return results;
  }

  void compare(const Kernel& ours, const Kernel& theirs, const Convolution& c) {
    at::set_num_threads(static_cast<int>(any(1, 3)));
    const at::Tensor gradient = noise(theirs(c).sizes());
    const Tensors expected = run(theirs, c, gradient, at::kDouble);
    for (const auto& [type, tolerance] : {std::pair(at::kDouble, 1e-13), {at::kFloat, 1e-5}}) {
      const Tensors actual = run(ours, c, gradient, type);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        ASSERT_EQ(actual[i].sizes(), expected[i].sizes());
        ASSERT_LE((actual[i] - expected[i]).abs().max().item<double>(),
                  tolerance * (1 + expected[i].abs().max().item<double>()))
            << "result " << i << " in " << type << " of " << c.input.sizes() << " and " << c.weight.sizes();
      }
    }
  }

  Random random{Purpose::kGeneratedData, {}};
  at::Generator generator = at::detail::createCPUGenerator(1);
};

at::Tensor reference(const Convolution& c) {
  return at::conv2d(c.input, c.weight, c.bias, c.stride, c.padding, c.dilation);
}

TEST_P(Kernels, FewChannels) {
  for (int trial = 0; trial < 120; ++trial) {
    const std::int64_t in = any(1, 5);
    const std::int64_t out = any(1, 11);
    const Convolution c{noise({any(1, 37), in, any(3, 13), any(3, 13)}),
                        noise({out, in, any(1, 5), any(1, 5)}),
                        any(0, 1) == 1 ? noise({out}) : at::Tensor(),
                        {any(1, 2), any(1, 3)},
                        {any(0, 2), any(0, 2)},
                        {any(1, 2), any(1, 2)}};
    const Epilogue epilogue{any(0, 1) == 1, any(0, 1) == 1};
    if (std::min(c.output_size(0), c.output_size(1)) < 2) continue;
    const auto theirs = [&](const Convolution& given) {
      const at::Tensor result = epilogue.relu ? reference(given).relu() : reference(given);
      return epilogue.pool ? at::max_pool2d(result, {2, 2}) : result;
    };
    const at::MemoryFormat format = any_format();
    compare([&](const Convolution& given) { return convolve_few_channels(given, epilogue, format); }, theirs,
            c);
  }
}

TEST_P(Kernels, Winograd) {
  for (int trial = 0; trial < 25; ++trial) {
    const std::int64_t in = 16 * any(1, 3);
    const std::int64_t out = 16 * any(1, 3);
    compare(convolve_winograd, reference,
            {noise({any(1, 19), in, any(3, 22), any(3, 22)}),
             noise({out, in, 3, 3}),
             any(0, 1) == 1 ? noise({out}) : at::Tensor(),
             {1, 1},
             {any(0, 2), any(0, 2)}});
  }
}

// Rounding errors grow with the channels, and after a ReLU they cancel less.
TEST_P(Kernels, WinogradAtAResNetsWidths) {
  for (const auto& [channels, side] : {std::pair(64, 28), {128, 14}, {256, 8}, {512, 4}}) {
    compare(convolve_winograd, reference,
            {noise({2, channels, side, side}).relu(), noise({channels, channels, 3, 3}), {}, {1, 1}, {1, 1}});
  }
}

TEST_P(Kernels, SkinnyLinear) {
  for (int trial = 0; trial < 25; ++trial) {
    const std::int64_t in = 16 * any(1, 140);
    compare([](const Convolution& c) { return skinny_linear(c.input, c.weight); },
            [](const Convolution& c) { return c.input.mm(c.weight.t()); },
            {noise({any(1, 70), in}), noise({any(1, 50), in})});
  }
}

TEST_P(Kernels, WideCrossEntropy) {
  for (int trial = 0; trial < 25; ++trial) {
    const at::Tensor logits = noise({any(1, 9), any(1, 3000)}) * any(1, 40);
    const at::Tensor labels = at::randint(logits.size(1), {logits.size(0)}, generator, at::kLong);
    labels[0].fill_(trial % 2 == 0 ? kNoTarget : 0);
    compare([&](const Convolution& c) { return wide_cross_entropy(c.input, labels); },
            [&](const Convolution& c) { return summed_cross_entropy(c.input, labels); }, {logits});
    logits[-1][any(0, logits.size(1) - 1)].fill_(trial % 3 == 0 ? INFINITY : NAN);
    EXPECT_TRUE(wide_cross_entropy(logits, labels.clamp_min(0)).isnan().item<bool>());
  }
}

TEST_P(Kernels, NanPassesThroughPoolingAndReluInItsOwnSample) {
  const Convolution c{noise({9, 1, 6, 6}), noise({2, 1, 3, 3})};
  c.input[4][0][3][3].fill_(NAN);
  const at::Tensor result = convolve_few_channels(c, {true, true}, at::MemoryFormat::Contiguous);
  EXPECT_TRUE(result.isnan().equal(at::max_pool2d(reference(c), {2, 2}).isnan()));
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, Kernels, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST(OwnConvolutions, TakeInOnlyWhatNothingElseReads) {
  const Model model = build_model([](Builder& net, Value x) {
    const Conv conv{.in = 1, .out = 1, .kernel = 3};
    x = net.max_pool2d(net.max_pool2d(net.relu_(net["a"].conv2d(x, conv)), 2, 2), 2, 2);
    x = net["b"].conv2d(x, conv);
    x = net.add_(net.op("aten::relu", {x}), x);
    return net.max_pool2d(net["c"].conv2d(x, conv), 2, 1);
  });
  std::string ops;
  for (const Node& node : with_own_kernels(model.training).nodes)
    ops += node.op.substr(node.op.rfind(':') + 1) + " ";
  EXPECT_EQ(ops, "conv2d max_pool2d conv2d relu add_.Tensor conv2d max_pool2d ");
}

}  // namespace
}  // namespace lockstep
