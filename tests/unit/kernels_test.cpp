// Lockstep's kernels against LibTorch's in float64, on every instruction set that this processor has.

#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/conv_transpose2d.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/randint.h>

#include <cmath>

#include "loader/dataset.h"
#include "unit/against_libtorch.h"
#include "worker/compile/native_kernels.h"
#include "worker/graph/builder.h"
#include "worker/kernels/convolution.h"
#include "worker/kernels/cross_entropy.h"
#include "worker/kernels/gradient_buffers.h"
#include "worker/kernels/linear.h"
#include "worker/kernels/moments.h"
#include "worker/kernels/rotary.h"
#include "worker/kernels/skinny_linear.h"
#include "worker/tasks/measures.h"

namespace lockstep {
namespace {

using Kernel = std::function<at::Tensor(const Convolution&)>;

class Kernels : public AgainstLibTorch {
 protected:
  using AgainstLibTorch::compare;

  void compare(const Kernel& ours, const Kernel& theirs, const Convolution& c, bool freezes = false) {
    const auto on_tensors = [&c](const Kernel& kernel) {
      return [&c, &kernel](const Tensors& t) {
        return kernel({t[0], t[1], t[2], c.stride, c.padding, c.dilation});
      };
    };
    compare(on_tensors(ours), on_tensors(theirs), {c.input, c.weight, c.bias}, freezes);
  }

  // It may have no output.
  Convolution any_convolution(std::int64_t in, std::int64_t out, std::int64_t groups,
                              std::int64_t most_side) {
    const auto usually_one = [&] { return coin() ? 1 : any(1, 3); };
    const bool pointwise = any(0, 4) == 0;
    return {strided_noise({any(1, 5), in, any(1, most_side), any(1, most_side)}),
            noise({out, in / groups, pointwise ? 1 : any(1, 7), pointwise ? 1 : any(1, 7)}),
            noise_or_none({out}),
            {usually_one(), usually_one()},
            {pointwise ? any(0, 4) / 4 : any(0, 4), pointwise ? 0 : any(0, 4)},
            {usually_one(), usually_one()}};
  }
};

at::Tensor reference(const Convolution& c) {
  return at::conv2d(c.input, c.weight, c.bias, c.stride, c.padding, c.dilation,
                    c.input.size(1) / c.weight.size(1));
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
             {any(0, 2), any(0, 2)}},
            /*freezes=*/true);
  }
}

// Rounding errors grow with the channels, and after a ReLU they cancel less.
TEST_P(Kernels, WinogradAtAResNetsWidths) {
  for (const auto& [channels, side] : {std::pair(64, 28), {128, 14}, {256, 8}, {512, 4}}) {
    compare(convolve_winograd, reference,
            {noise({2, channels, side, side}).relu(), noise({channels, channels, 3, 3}), {}, {1, 1}, {1, 1}});
  }
}

TEST_P(Kernels, Patches) {
  for (int trial = 0; trial < 80; ++trial) {
    const Convolution c = any_convolution(any(1, 40), any(1, 70), 1, trial % 8 == 0 ? 45 : 14);
    if (std::min(c.output_size(0), c.output_size(1)) > 0)
      compare(convolve_patches, reference, c, /*freezes=*/true);
  }
}

TEST_P(Kernels, TransposedConvolution) {
  for (int trial = 0; trial < 50; ++trial) {
    const std::int64_t out = any(1, 20);
    Convolution c = any_convolution(any(1, 30), out, 1, trial % 8 == 0 ? 30 : 9);
    c.weight = c.weight.transpose(0, 1);
    const Convolution::Pair extra{any(0, c.stride[0] - 1), any(0, c.stride[1] - 1)};
    const auto extent = [&](int axis) {
      return ((c.input.size(2 + axis) - 1) * c.stride[axis]) +
             (c.dilation[axis] * (c.weight.size(2 + axis) - 1)) + 1 + extra[axis] - (2 * c.padding[axis]);
    };
    if (std::min(extent(0), extent(1)) < 1) continue;
    compare([&](const Convolution& given) { return convolve_transposed(given, {extent(0), extent(1)}); },
            [&](const Convolution& given) {
              return at::conv_transpose2d(given.input, given.weight, given.bias, c.stride, c.padding, extra,
                                          1, c.dilation);
            },
            c, /*freezes=*/true);
  }
}

TEST_P(Kernels, Depthwise) {
  for (int trial = 0; trial < 80; ++trial) {
    const std::int64_t channels = any(1, trial % 8 == 0 ? 20 : 150);
    const Convolution c = any_convolution(channels, channels, channels, trial % 8 == 0 ? 80 : 15);
    if (std::min(c.output_size(0), c.output_size(1)) > 0)
      compare(convolve_depthwise, reference, c, /*freezes=*/true);
  }
}

// The last shapes take several blocks, and are cut along each dimension for the threads.
TEST_P(Kernels, Linears) {
  std::vector<Shape> shapes{{50, 1100, 700}, {3000, 20, 30}, {7, 600, 1500}};
  while (shapes.size() < 50) shapes.push_back({any(1, 60), any(1, 90), any(1, 150)});
  for (const Shape& shape : shapes) {
    const std::int64_t in = shape[1];
    Tensors inputs{strided_noise({any(1, 3), shape[0], in})};
    for (std::int64_t layers = any(1, 3), out = shape[2]; layers > 0; --layers, out = any(1, 70))
      inputs.insert(inputs.end(), {coin() ? noise({out, in}) : noise({in, out}).t(), noise_or_none({out})});
    const std::size_t unused = any(1, 4);
    const auto joined = [&](bool own) {
      return [=](const Tensors& t) {
        std::vector<LinearLayer> layers;
        for (std::size_t i = 1; i < t.size(); i += 2) layers.push_back({t[i], t[i + 1]});
        Tensors outputs = own ? linears(t[0], layers) : Tensors();
        for (const auto& [weight, bias] : std::span(layers).subspan(outputs.size()))
          outputs.push_back(at::linear(t[0], weight, bias));
        if (unused < outputs.size()) outputs.erase(outputs.begin() + unused);
        return at::cat(outputs, -1);
      };
    };
    compare(joined(true), joined(false), inputs, /*freezes=*/true);
  }
}

TEST_P(Kernels, AFactorMayBeOverwrittenIfBackwardDoesNotReadIt) {
  const at::Tensor adjacency = noise({6, 6});
  const auto layer = [&](bool own) {
    return [&, own](const Tensors& t) {
      const at::Tensor fixed = adjacency.to(t[0].dtype());
      const at::Tensor features = t[0] * 2;
      return features.add_(own ? linears(fixed, {{features.t()}})[0] : fixed.mm(features));
    };
  };
  compare(layer(true), layer(false), {noise({6, 9})});
}

TEST_P(Kernels, WeightGradientsGoWhereTheyAreAskedFor) {
  const at::Tensor input = noise({7, 5});
  const at::Tensor weight = noise({5, 5}).requires_grad_();
  const auto gradient_with = [&](at::Tensor buffer, bool tied) {
    const GradientBuffers buffers([&](const void* parameter) {
      return parameter == weight.const_data_ptr() ? std::exchange(buffer, {}) : at::Tensor();
    });
    const at::Tensor output = linears(input, {{weight.t()}})[0];
    (tied ? linears(output, {{weight}})[0] : output).square().sum().backward();
    return std::exchange(weight.mutable_grad(), {});
  };
  const at::Tensor buffer = noise({5, 5});
  EXPECT_EQ(gradient_with(buffer, false).const_data_ptr(), buffer.const_data_ptr());
  EXPECT_TRUE(buffer.equal(gradient_with({}, false)));
  EXPECT_TRUE(gradient_with(buffer, true).equal(gradient_with({}, true)));
}

TEST_P(Kernels, Rotary) {
  for (int trial = 0; trial < 20; ++trial) {
    const Shape shape{any(1, 3), any(1, 4), any(1, 9), 2 * any(1, 35)};
    const Shape table{coin() ? 1 : shape[0], 1, shape[2], shape[3]};
    const bool learned = trial % 4 == 0;
    const auto tables = [&](const at::Tensor& t) { return learned ? t : t.detach(); };
    compare([&](const Tensors& t) { return rotate(t[0], tables(t[1]), tables(t[2])); },
            [&](const Tensors& t) {
              const Tensors halves = t[0].chunk(2, -1);
              return (t[0] * tables(t[1])) + (at::cat({-halves[1], halves[0]}, -1) * tables(t[2]));
            },
            {strided_noise(shape), strided_noise(table), strided_noise(table)});
  }
}

TEST_P(Kernels, MeanOfPixels) {
  for (int trial = 0; trial < 20; ++trial) {
    compare([](const Tensors& t) { return broadcast_mean(t[0], {t[0].size(0), t[0].size(1), 1, 1}); },
            [](const Tensors& t) { return t[0].mean({2, 3}, /*keepdim=*/true); },
            {strided_noise({any(1, 4), any(1, 70), any(1, 30), any(1, 30)})});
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
    compare([&](const Tensors& t) { return wide_cross_entropy(t[0], labels); },
            [&](const Tensors& t) { return summed_cross_entropy(t[0], labels); }, {logits});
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

INSTANTIATE_TEST_SUITE_P(InstructionSets, Kernels, Kernels::instruction_sets(), Kernels::name_of);

TEST(OwnConvolutions, TakeInOnlyWhatNothingElseReads) {
  const Model model = build_model([](Builder& net, Value x) {
    const Conv conv{.in = 1, .out = 1, .kernel = 3};
    x = net.max_pool2d(net.max_pool2d(net.relu_(net["a"].conv2d(x, conv)), 2, 2), 2, 2);
    x = net["b"].conv2d(x, conv);
    x = net.add_(net.op("aten::relu", {x}), x);
    return net.max_pool2d(net["c"].conv2d(x, conv), 2, 1);
  });
  std::string ops;
  for (const Node& node : with_native_kernels(model.training).nodes)
    ops += node.op.substr(node.op.rfind(':') + 1) + " ";
  EXPECT_EQ(ops, "conv2d max_pool2d conv2d relu add_.Tensor conv2d max_pool2d ");
}

}  // namespace
}  // namespace lockstep
