// Graphs of element-wise operators and normalisations, fused and as LibTorch runs them.

#include <ATen/ops/linspace.h>
#include <gmock/gmock.h>

#include <cmath>

#include "unit/against_libtorch.h"
#include "worker/compile/executable.h"

namespace lockstep {
namespace {

// A graph whose tensors are all inputs.
struct Recorder {
  Value input(const at::Tensor& tensor) {
    inputs.push_back(tensor);
    return graph.inputs.emplace_back(graph.new_value());
  }
  Argument input_or_none(const at::Tensor& tensor) { return tensor.defined() ? input(tensor) : Argument(); }

  Value op(const std::string& name, std::vector<Argument> arguments) {
    graph.outputs = {graph.new_value()};
    graph.nodes.push_back({"aten::" + name, std::move(arguments), graph.outputs});
    return graph.outputs[0];
  }

  AgainstLibTorch::Function compiled(bool fused) const {
    return [this, fused](const Tensors& given) {
      const auto executable = compile(
          graph, {.weights = given[0].options(), .native_kernels = fused, .least_fused_normalisation = 0});
      return executable->run({}, given, Feed::kShared, [](const Node&, const Stack&) {})[0][0];
    };
  }

  // The operators after fusing, without their namespace and number.
  std::string fused() const {
    std::string names;
    for (const Node& node : run_passes(graph, {.weights = at::kDouble, .native_kernels = true}).graph.nodes)
      names += " " + node.op.substr(0, node.op.find('.')).substr(node.op.rfind(':') + 1);
    return names.substr(1);
  }

  Graph graph;
  Tensors inputs;
};

class Chains : public AgainstLibTorch {
 protected:
  void check(const Recorder& net, bool freezes = true) {
    SCOPED_TRACE(net.fused());
    compare(net.compiled(true), net.compiled(false), net.inputs, freezes);
  }

  Shape any_shape(std::int64_t rank) {
    Shape shape(rank);
    for (std::int64_t& size : shape) size = any(2, 6);
    shape[any(0, rank - 1)] = any(2, 70);
    shape[any(0, rank - 1)] = any(2, rank < 3 ? 700 : 40);
    return shape;
  }

  Shape broadcast_to(Shape shape) {
    if (coin()) return shape;
    for (std::int64_t& size : shape) size = coin() ? size : 1;
    return {shape.begin() + any(0, std::ssize(shape)), shape.end()};
  }

  // Of x, and of an earlier value or a new input. Divisors and roots stay away from zero.
  Value any_step(Recorder& net, Value x, const std::vector<Value>& earlier, const Shape& shape) {
    const auto other = [&] {
      return coin() ? earlier[any(0, std::ssize(earlier) - 1)]
                    : net.input(strided_noise(broadcast_to(shape)));
    };
    const auto positive = [&](Value value) { return net.op("add.Scalar", {net.op("square", {value}), 0.5}); };
    constexpr std::array kUnary{"neg",        "sigmoid",   "relu", "relu6", "hardtanh",
                                "leaky_relu", "hardswish", "silu", "gelu"};
    switch (any(0, 11)) {
      case 0: return net.op("add.Tensor", {x, other()});
      case 1: return net.op("sub.Tensor", {x, other(), 0.5});
      case 2: return net.op("rsub.Scalar", {x, std::int64_t{1}});
      case 3: return net.op("mul.Tensor", {other(), x});
      case 4: return net.op("div.Tensor", {x, positive(other())});
      case 5: return net.op("sqrt", {positive(x)});
      case 6: return net.op("gelu", {net.op("to.dtype", {x, Deferred::kWeightType}), std::string("tanh")});
      case 7: return net.op("pow.Tensor_Scalar", {net.op("sigmoid", {x}), any(2, 4)});
      case 8: return net.op("silu_", {net.op("add_.Tensor", {net.op("mul.Scalar", {x, 0.75}), other()})});
      default: return net.op(kUnary.at(any(0, kUnary.size() - 1)), {x});
    }
  }

  void add_steps(Recorder& net, std::vector<Value> values, const Shape& shape, std::int64_t count) {
    for (; count > 0; --count) values.push_back(any_step(net, values.back(), values, shape));
  }

  // Its running statistics are constants, which the result shows after they have moved.
  Value batch_norm(Recorder& net, Value x, std::int64_t channels, std::vector<Value>& running) {
    const bool training = any(0, 2) > 0;
    if (!training || coin()) {
      for (int i = 0; i < 2; ++i)
        running.push_back(net.op("exp", {net.op("detach", {net.input(noise({channels}))})}));
    }
    const auto statistic = [&](int i) { return running.empty() ? Argument() : running[i]; };
    return net.op("batch_norm", {x, net.input_or_none(noise_or_none({channels})),
                                 net.input_or_none(noise_or_none({channels})), statistic(0), statistic(1),
                                 training, 0.3, 0.1, false});
  }
};

TEST_P(Chains, OfElementwiseOperators) {
  for (int trial = 0; trial < 150; ++trial) {
    Recorder net;
    const Shape shape = trial % 30 == 0 ? Shape{any(70'000, 99'000)} : any_shape(any(1, 4));
    add_steps(net, {net.input(strided_noise(shape))}, shape, any(1, 5));
    check(net);
  }
}

TEST_P(Chains, AfterBatchNorm) {
  for (int trial = 0; trial < 60; ++trial) {
    Recorder net;
    const Shape shape = trial % 20 == 0 ? Shape{9, 24, 33, 35} : any_shape(any(2, 5));
    const Value x = net.input(strided_noise(shape));
    std::vector<Value> running;
    add_steps(net, {x, batch_norm(net, x, shape[1], running)}, shape, any(0, 2));
    running.push_back(net.op("flatten.using_ints", {net.graph.outputs[0]}));
    net.op("cat", {running});
    EXPECT_THAT(net.fused(), testing::HasSubstr("batch_norm"));
    check(net);
  }
}

TEST_P(Chains, OverManyRowsOfFewChannels) {
  for (const std::int64_t channels : {3, 8, 12, 24, 40}) {
    Recorder net;
    const Shape shape{(16'000 / channels * 4) + any(0, 3), channels};
    const Value x = net.input(noise(shape));
    std::vector<Value> running;
    const Value scaled = net.op("mul.Tensor", {batch_norm(net, x, channels, running), net.input(noise({1}))});
    net.op("add.Tensor", {scaled, net.input(noise({channels, 2}).select(1, 0))});
    check(net);
  }
}

TEST_P(Chains, AfterGroupNormLayerNormAndRmsNorm) {
  for (int trial = 0; trial < 90; ++trial) {
    Recorder net;
    Shape shape = any_shape(any(2, 4));
    const std::int64_t groups = any(1, 3);
    shape[1] *= groups;
    const Value x = net.input(strided_noise(shape));
    const Shape features = trial % 3 == 0 ? Shape{shape[1]} : Shape(shape.end() - any(1, 2), shape.end());
    const auto parameter = [&] { return net.input_or_none(noise_or_none(features)); };
    const Value normalised =
        trial % 3 == 0   ? net.op("group_norm", {x, groups, net.input(noise(features)), parameter(), 0.1})
        : trial % 3 == 1 ? net.op("layer_norm", {x, features, parameter(), parameter(), 0.1})
                         : net.op("rms_norm", {x, features, parameter(), 0.1});
    add_steps(net, {x, normalised}, shape, any(0, 2));
    check(net);
  }
}

TEST_P(Chains, ALargeMeanDoesNotCancelTheVariance) {
  Recorder net;
  net.op("layer_norm", {net.input((noise({5, 3000}) + 1000).to(at::kFloat)), Shape{3000}});
  const at::Tensor deviation = net.compiled(true)(net.inputs).to(at::kDouble).std(1, /*unbiased=*/false);
  EXPECT_LT((deviation - 1).abs().max().item<double>(), 1e-4);
}

TEST_P(Chains, ActivationsHoldFarFromZeroAndPassNanOn) {
  for (const char* name : {"sigmoid", "relu", "hardtanh", "leaky_relu", "hardswish", "silu", "gelu"}) {
    Recorder net;
    net.op(name,
           {net.op("neg", {net.input(at::linspace(-12, 12, 4001, at::kDouble).sinh().to(at::kFloat))})});
    const at::Tensor expected = net.compiled(false)({net.inputs[0].to(at::kDouble)});
    EXPECT_TRUE(net.compiled(true)(net.inputs).to(at::kDouble).allclose(expected, 4e-7, 4e-7)) << name;
    net.inputs[0].slice(0, 0, {}, 7).fill_(NAN);
    EXPECT_TRUE(net.compiled(true)(net.inputs).isnan().equal(net.inputs[0].isnan())) << name;
  }
}

TEST_P(Chains, ATinySigmoidHasALogarithm) {
  Recorder net;
  const Value margin = net.op("neg", {net.input(at::linspace(20, 86, 5000, at::kDouble))});
  net.op("log", {net.op("sigmoid", {margin})});
  EXPECT_EQ(net.fused(), "neg+sigmoid log");
  check(net, /*freezes=*/false);
}

TEST_P(Chains, DropoutHasIndependentMasksAndTheSameOnesInBackward) {
  Recorder net;
  const Value x = net.input(strided_noise({301, 7, 99}).fill_(1).to(at::kFloat).requires_grad_());
  net.op("add.Tensor", {net.op("dropout", {x, 0.5, true}), net.op("dropout", {x, 0.75, true})});
  ASSERT_EQ(net.fused(), "dropout+dropout+add");
  at::Generator of_dropout = at::detail::getDefaultCPUGenerator();
  const auto result_with = [&](std::uint64_t seed, int threads) {
    of_dropout.set_current_seed(seed);
    at::set_num_threads(threads);
    return net.compiled(true)(net.inputs);
  };
  const auto share = [](const at::Tensor& chosen) { return chosen.to(at::kDouble).mean().item<double>(); };
  const at::Tensor result = result_with(1, 1);
  for (const auto& [value, expected] : {std::pair(0, 0.375), {2, 0.375}, {4, 0.125}, {6, 0.125}})
    EXPECT_NEAR(share(result == value), expected, 0.005) << value;
  for (const at::Tensor& other : {result.roll(1, 0), result.roll(1, 1), result.roll(1, 2), result_with(2, 1)})
    EXPECT_NEAR(share(result == other), 0.3125, 0.005);
  EXPECT_TRUE(result.equal(result_with(1, 3)));
  result.sum().backward();
  EXPECT_TRUE(net.inputs[0].grad().equal(result));
}

TEST_P(Chains, LeaveOutWhatOthersReadOrWrite) {
  const auto check_with = [&](const std::string& expected,
                              const std::function<void(Recorder&, Value, Value)>& record) {
    Recorder net;
    const Value x = net.input(noise({4, 4}));
    record(net, x, net.op("mm", {x, x}));
    EXPECT_EQ(net.fused(), expected);
    check(net, /*freezes=*/false);
  };
  check_with("mm add+relu",
             [](Recorder& net, Value x, Value y) { net.op("relu_", {net.op("add_.Tensor", {y, x})}); });
  check_with("mm t add_ silu_ mm", [](Recorder& net, Value x, Value y) {
    const Value view = net.op("t", {y});
    net.op("mm", {net.op("silu_", {net.op("add_.Tensor", {y, x})}), view});
  });
  check_with("mm neg type_as fill_diagonal_ silu+add", [](Recorder& net, Value x, Value y) {
    const Value before = net.op("neg", {y});
    const Value after = net.op("fill_diagonal_", {net.op("type_as", {y, x}), 2.0});
    net.op("add.Tensor", {net.op("silu", {before}), after});
  });
  check_with("mm gelu relu+neg mm", [](Recorder& net, Value, Value y) {
    const Value shared = net.op("gelu", {y});
    net.op("mm", {net.op("neg", {net.op("relu", {shared})}), shared});
  });
}

// With narrower vectors, a chain runs LibTorch's operators.
std::vector<std::int64_t> from_avx2_on() {
  std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  std::erase_if(targets, [](std::int64_t target) { return target > HWY_AVX2; });
  return targets;
}

INSTANTIATE_TEST_SUITE_P(InstructionSets, Chains, testing::ValuesIn(from_avx2_on()), Chains::name_of);

}  // namespace
}  // namespace lockstep
