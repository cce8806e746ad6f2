// The compiler, in a program that links neither MPI nor the configuration.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include <numbers>

#include "base/error.h"
#include "worker/compile/executable.h"
#include "worker/graph/builder.h"
#include "worker/graph/print.h"
#include "worker/kernels/linear_cross_entropy.h"
#include "worker/kernels/row_entropy_math.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

at::TensorOptions on_cpu() { return at::kDouble; }
at::TensorOptions on_gpu() { return on_cpu().device(at::kCUDA); }

Model small_network() {
  return build_model([](Builder& net, Value x) {
    x = net.max_pool2d(net.relu_(net["conv"].conv2d(x, {.in = 1, .out = 2, .kernel = 3})), 2, 2);
    return net["fc"].linear(net.flatten(net["bn"].batch_norm(x, 2)), 8, 3);
  });
}

// The graph's text, as given and after each pass that ran.
std::map<std::string, std::string> printed(const Graph& graph, const CompileOptions& options) {
  std::map<std::string, std::string> texts;
  run_passes(graph, options, [&](std::string_view pass, const BoundGraph& bound) {
    texts[std::string(pass)] = to_text(bound);
  });
  return texts;
}

std::vector<std::string> passes_run(const CompileOptions& options) {
  std::vector<std::string> names;
  run_passes(build_model([](Builder&, Value x) { return x; }).training, options,
             [&](std::string_view pass, const BoundGraph&) { names.emplace_back(pass); });
  return names;
}

at::Tensor noise(at::IntArrayRef shape, std::uint64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), on_cpu());
}

Tensors parameters_for(const Model& model, const Graph& graph, std::uint64_t seed) {
  Tensors parameters;
  for (const auto& [name, value] : graph.tensors) {
    const TensorSpec& spec = *std::ranges::find(model.tensors, name, &TensorSpec::name);
    const at::Tensor values = noise(spec.shape, seed++).abs();  // a variance among them
    parameters.push_back(spec.role == TensorSpec::Role::kCounter ? values.to(at::kLong) : values);
  }
  return parameters;
}

std::vector<Tensors> run(Executable& executable, const Tensors& parameters, const at::Tensor& input) {
  return executable.run(parameters, {input}, Feed::kShared, [](const Node&, const Stack&) {});
}

TEST(Printer, GivesALineForEachTensorAndNode) {
  const Model model = build_model([](Builder& net, Value x) { return net.relu_(net["fc"].linear(x, 2, 3)); });
  EXPECT_EQ(to_text(model.training),
            "%0 = inputs\n%2 = fc.bias\n%1 = fc.weight\n%3 = aten::linear(%0, %1, %2)  # fc\n%4 = "
            "aten::relu_(%3)\nreturn %4\n");
}

TEST(Operators, AttentionDrawsOnlyWithDropout) {
  const auto with = [](Argument dropout) {
    const Value x{0};
    Graph graph;
    graph.nodes.push_back(
        {"aten::scaled_dot_product_attention",
         {x, x, x, Deferred::kSchemaDefault, std::move(dropout), Deferred::kSchemaDefault, 0.5}});
    return graph;
  };
  EXPECT_FALSE(draws_noise(with(Deferred::kSchemaDefault)));
  EXPECT_FALSE(draws_noise(with(0.0)));
  EXPECT_TRUE(draws_noise(with(0.1)));
}

TEST(Passes, RunInOrderWhereTheyApply) {
  const SumOverRanks sum = [](const at::Tensor&) {};
  EXPECT_THAT(passes_run({.weights = on_cpu()}), ElementsAre("given", "layered_rnns"));
  EXPECT_THAT(
      passes_run(
          {.weights = on_cpu(), .native_kernels = true, .joins_operators = true, .sync_batch_norm = sum}),
      ElementsAre("given", "sync_batch_norm", "patterns", "selected_token", "labelled_logits",
                  "spelled_attention", "layered_rnns", "native_attention", "native_kernels", "fuse_chains"));
  EXPECT_THAT(passes_run({.weights = on_cpu(), .native_kernels = true, .vmap_members = 2}),
              ElementsAre("given", "selected_token", "layered_rnns"));
  EXPECT_THAT(passes_run({.weights = on_cpu(), .native_kernels = true, .mixed_precision = true}),
              Not(testing::Contains("spelled_attention")));
  EXPECT_THAT(
      passes_run(
          {.weights = on_gpu(), .native_kernels = true, .joins_operators = true, .deterministic = true}),
      ElementsAre("given", "check_gpu_support", "patterns", "selected_token", "labelled_logits",
                  "causal_masks", "layered_rnns", "masked_assignments", "deterministic_pooling",
                  "native_attention"));
}

TEST(Passes, SyncBatchNormLeavesEvaluationAlone) {
  const CompileOptions options{.weights = on_cpu(), .sync_batch_norm = [](const at::Tensor&) {}};
  const Model model = small_network();
  EXPECT_THAT(printed(model.training, options).at("sync_batch_norm"),
              HasSubstr("= lockstep::sync_batch_norm("));
  const auto evaluation = printed(model.evaluation, options);
  EXPECT_EQ(evaluation.at("sync_batch_norm"), evaluation.at("given"));
}

TEST(Passes, OwnKernelsTakeInTheReluAndThePooling) {
  const std::string text =
      printed(small_network().training, {.weights = on_cpu(), .native_kernels = true}).at("native_kernels");
  EXPECT_THAT(text, HasSubstr("true, true)  # conv"));
  EXPECT_THAT(text, Not(HasSubstr("max_pool2d")));
}

TEST(Passes, KeepTheResults) {
  const Model model = small_network();
  const at::Tensor input = noise({5, 1, 6, 6}, 0);
  const auto result = [&](const CompileOptions& options) {
    return run(*compile(model.training, options), parameters_for(model, model.training, 1), input)[0][0];
  };
  int sums = 0;
  const at::Tensor rewritten = result(
      {.weights = on_cpu(), .native_kernels = true, .sync_batch_norm = [&](const at::Tensor&) { ++sums; }});
  EXPECT_TRUE(rewritten.allclose(result({.weights = on_cpu()}), 0, 1e-10));
  EXPECT_EQ(sums, 1);
}

TEST(Passes, KeepThePlacesOfTensorsThatNothingReads) {
  Graph graph;
  const auto op = [&](const std::string& name, std::vector<Argument> arguments) {
    graph.outputs = {graph.new_value()};
    graph.nodes.push_back({"aten::" + name, std::move(arguments), graph.outputs});
    return graph.outputs[0];
  };
  graph.inputs = {graph.new_value()};
  graph.tensors = {{"auxiliary", graph.new_value()}, {"gain", graph.new_value()}};
  const Value x = op("mul.Tensor", {graph.inputs[0], graph.tensors.at("gain")});
  const Value gate = op("add.Tensor", {op("erf", {op("div.Tensor", {x, std::numbers::sqrt2})}), 1.0});
  op("mul.Tensor", {op("mul.Tensor", {x, 0.5}), gate});

  const CompileOptions joining{.weights = on_cpu(), .joins_operators = true};
  ASSERT_THAT(printed(graph, joining).at("patterns"), HasSubstr("aten::gelu"));
  const auto result = [&](const CompileOptions& options) {
    return run(*compile(graph, options), {noise({4}, 1), noise({4}, 2)}, noise({3, 4}, 0))[0][0];
  };
  EXPECT_TRUE(result(joining).allclose(result({.weights = on_cpu()}), 0, 1e-12));
}

// Rows, classes, whether the loss has class weights, and its label smoothing.
class LinearCrossEntropyTest : public testing::TestWithParam<std::tuple<int, int, bool, double>> {};

TEST_P(LinearCrossEntropyTest, EqualsLibTorchsInChunksOfAnySize) {
  const auto [rows, classes, weighted, smoothing] = GetParam();
  const Tensors inputs{noise({rows, 5}, 1).requires_grad_(), noise({classes, 5}, 2).requires_grad_(),
                       noise({classes}, 3).requires_grad_()};
  const at::Tensor labels = (noise({rows}, 4).abs() * 1e6).to(at::kLong).remainder(classes);
  labels.slice(0, 2, 4).fill_(1);
  const OutputLayer layer{inputs[1], inputs[2], weighted ? noise({classes}, 5).abs() : at::Tensor(), 1,
                          smoothing};
  const auto with_gradients = [&](const at::Tensor& loss) {
    Tensors all = torch::autograd::grad({0.3 * loss}, inputs);
    all.push_back(loss);
    return all;
  };
  const Tensors expected =
      with_gradients(at::cross_entropy_loss(at::linear(inputs[0], inputs[1], inputs[2]), labels,
                                            layer.class_weights, at::Reduction::Sum, 1, smoothing));
  for (const int most_rows : {1, 4, 100}) {
    const Tensors found = with_gradients(linear_cross_entropy(inputs[0], labels, layer, most_rows));
    for (std::size_t i = 0; i < found.size(); ++i)
      EXPECT_TRUE(found[i].allclose(expected[i], 0, 1e-11)) << i << " with " << most_rows;
  }
}

INSTANTIATE_TEST_SUITE_P(Shapes, LinearCrossEntropyTest,
                         testing::Combine(testing::Values(0, 11), testing::Values(7, 2051), testing::Bool(),
                                          testing::Values(0.0, 0.2)));

// A GPU's threads, one after the other.
template <typename T>
at::Tensor row_entropies(const at::Tensor& logits, const at::Tensor& labels, std::int64_t classes) {
  constexpr int kThreads = 5;
  const at::Tensor losses = logits.new_empty({logits.size(0)}, at::kFloat);
  const RowEntropyArgs job{.logits = logits.data_ptr(),
                           .rows = logits.size(0),
                           .width = logits.size(1),
                           .classes = classes,
                           .labels = labels.const_data_ptr<std::int64_t>(),
                           .ignored_label = 1,
                           .losses = losses.data_ptr<float>()};
  for (std::int64_t number = 0; number < job.rows; ++number) {
    const LogitsRow<T> row(job, number);
    LogSum total = LogSum::empty();
    for (int thread = 0; thread < kThreads; ++thread) total = total + row.sum_part(thread, kThreads);
    row.write_loss(total.value());
    for (int thread = 0; thread < kThreads; ++thread) row.write_gradients(total.value(), thread, kThreads);
  }
  return losses;
}

TEST(RowEntropy, EqualsLibTorchsInFloat32AndIgnoresThePadding) {
  for (const auto& [type, entropies] : {std::pair{at::kFloat, &row_entropies<float>},
                                        {at::kHalf, &row_entropies<at::Half>},
                                        {at::kBFloat16, &row_entropies<at::BFloat16>}}) {
    for (const std::int64_t classes : {3, 64, 203}) {
      const at::Tensor logits = (30 * noise({6, 256}, classes)).to(type);
      logits[0].add_(200);
      logits[2].narrow(0, 1, classes - 2).fill_(-std::numeric_limits<double>::infinity());
      const at::Tensor labels = at::tensor(Shape{0, 1, classes - 1, 2, classes - 1, 2});
      const at::Tensor wide = logits.narrow(1, 0, classes).to(at::kDouble).requires_grad_();
      const at::Tensor losses = at::cross_entropy_loss(wide, labels, {}, at::Reduction::None, 1);
      const at::Tensor gradient = torch::autograd::grad({losses.sum()}, {wide})[0];

      EXPECT_TRUE(entropies(logits, labels, classes).to(at::kDouble).allclose(losses, 1e-6, 3e-5));
      EXPECT_TRUE(logits.narrow(1, 0, classes)
                      .to(at::kDouble)
                      .allclose(gradient, type == at::kFloat ? 0 : 0x1p-8, 3e-5));
      EXPECT_EQ(logits.slice(1, classes).count_nonzero().item<int>(), 0);
      EXPECT_TRUE(entropies(logits, labels.fill_(classes), classes).isnan().all().item<bool>());
    }
  }
}

TEST(Executable, TakesItsParametersWithEachCallAndForAllMembersAtOnce) {
  const Model model = small_network();
  const Graph& graph = model.evaluation;
  const at::Tensor input = noise({5, 1, 6, 6}, 0);
  const std::array members{parameters_for(model, graph, 1), parameters_for(model, graph, 100)};
  Tensors stacked;
  for (std::size_t i = 0; i < members[0].size(); ++i)
    stacked.push_back(at::stack({members[0][i], members[1][i]}));

  const auto together = run(*compile(graph, {.weights = on_cpu(), .vmap_members = 2}), stacked, input);
  const auto solo = compile(graph, {.weights = on_cpu()});
  for (const std::size_t member : {0, 1})
    EXPECT_TRUE(run(*solo, members.at(member), input)[0][0].allclose(together[member][0], 0, 1e-10));
  EXPECT_FALSE(together[0][0].allclose(together[1][0]));
}

TEST(Executable, NamesTheModuleOfAnOperatorThatDoesNotExist) {
  const Model model = build_model([](Builder& net, Value x) { return net["odd"].op("aten::nothing", {x}); });
  EXPECT_THAT([&] { compile(model.training, {.weights = on_cpu()}); },
              ThrowsMessage<Error>(HasSubstr("odd")));
}

}  // namespace
}  // namespace lockstep
