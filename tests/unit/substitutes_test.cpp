// The operators that replace LibTorch's on a GPU give its values and gradients.

#include "worker/compile/substitutes/substitutes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/List.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "worker/core/tensors.h"

namespace lockstep {
namespace {

using Indices = c10::List<std::optional<at::Tensor>>;

// Makes an operator's arguments. What it draws through `leaf` gets a gradient.
using Leaf = std::function<at::Tensor(const Shape&)>;
using Arguments = std::function<Stack(const Leaf& leaf)>;

Tensors results_and_gradients(const Operator& op, const Arguments& arguments) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(1);
  Tensors leaves;
  Stack stack = arguments([&](const Shape& shape) {
    return leaves.emplace_back(at::randn(shape, at::kDouble).requires_grad_()).clone();
  });
  const c10::IValue self = stack[0];
  op.call(stack);
  if (op.schema->is_mutable()) stack.push_back(self);

  Tensors all;
  at::Tensor loss = leaves[0].new_zeros({});
  for (const c10::IValue& result : stack)
    loss = loss + (all.emplace_back(result.toTensor()) * at::randn(result.toTensor().sizes())).sum();
  loss.backward();
  for (const at::Tensor& leaf : leaves) all.push_back(leaf.grad());
  return all;
}

void expect_same(const BoundOperators& substitutes, const std::string& name, const Arguments& arguments) {
  const Tensors ours = results_and_gradients(substitutes.at(name), arguments);
  const Tensors theirs = results_and_gradients(operator_of({name}), arguments);
  ASSERT_EQ(ours.size(), theirs.size()) << name;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    ASSERT_EQ(ours[i].sizes(), theirs[i].sizes()) << name << " " << i;
    EXPECT_TRUE(ours[i].allclose(theirs[i], 0, 1e-12)) << name << " " << i;
  }
}

at::Tensor mask(const Shape& shape) { return at::randn(shape) > 0; }

TEST(Substitutes, AssignThroughMasks) {
  const std::vector<Arguments> cases{
      [](const Leaf& leaf) { return Stack{leaf({3, 4, 5}), Indices({mask({3, 4, 5})}), leaf({}), false}; },
      [](const Leaf& leaf) { return Stack{leaf({3, 4, 5}), Indices({mask({3, 4})}), leaf({5}), false}; },
      [](const Leaf& leaf) { return Stack{leaf({4, 4, 4}), Indices({mask({4})}), leaf({4, 1}), false}; },
      [](const Leaf& leaf) {
        return Stack{leaf({4, 4, 4}), Indices({std::nullopt, mask({4})}), leaf({1, 1}), false};
      },
      // LibTorch's own: a row for each chosen element, a sum, and whole numbers.
      [](const Leaf& leaf) {
        return Stack{leaf({3, 5}), Indices({at::randn({3}) < 99}), leaf({3, 5}), false};
      },
      [](const Leaf& leaf) { return Stack{leaf({3, 5}), Indices({mask({3, 5})}), leaf({}), true}; },
      [](const Leaf& leaf) {
        return Stack{leaf({3, 5}), Indices({mask({1}).to(at::kLong)}), leaf({}), false};
      },
  };
  for (const char* name : {"aten::index_put", "aten::index_put_"}) {
    for (const Arguments& arguments : cases) expect_same(masked_assignments(), name, arguments);
  }
  for (const char* name : {"aten::masked_fill.Tensor", "aten::masked_fill_.Tensor"}) {
    expect_same(masked_assignments(), name,
                [](const Leaf& leaf) { return Stack{leaf({3, 4, 5}), mask({4, 1}), leaf({})}; });
  }
}

Stack rnn_arguments(const Leaf& leaf, std::int64_t gates, std::int64_t directions) {
  constexpr std::int64_t kLayers = 3;
  constexpr std::int64_t kWidth = 4;
  const std::int64_t rows = gates * kWidth;
  Tensors weights;
  for (std::int64_t i = 0; i < kLayers * directions; ++i) {
    const std::int64_t inputs = i < directions ? 2 : directions * kWidth;
    weights.insert(weights.end(), {leaf({rows, inputs}), leaf({rows, kWidth}), leaf({rows}), leaf({rows})});
  }
  const Shape state{kLayers * directions, 6, kWidth};
  const c10::IValue first = gates == 4 ? c10::IValue(Tensors{leaf(state), leaf(state)}) : leaf(state);
  return {leaf({5, 6, 2}), first, weights, true, kLayers, /*dropout=*/0.3, true, directions == 2, false};
}

// On a CPU LibTorch draws the same masks between its layers.
TEST(Substitutes, RunRnnsLayerByLayer) {
  const std::map<std::string, std::int64_t> gates{{"aten::lstm.input", 4},
                                                  {"aten::gru.input", 3},
                                                  {"aten::rnn_tanh.input", 1},
                                                  {"aten::rnn_relu.input", 1}};
  for (const auto& [name, count] : gates) {
    for (const std::int64_t directions : {1, 2})
      expect_same(layered_rnns(), name,
                  [&](const Leaf& leaf) { return rnn_arguments(leaf, count, directions); });
  }
}

TEST(Substitutes, PoolToAnySize) {
  for (const Shape& bins : {Shape{4}, {1, 1}, {2, 3}, {4, 5}, {7, 11}, {2, 4, 3}}) {
    const Shape shape = bins.size() == 1 ? Shape{2, 3, 9} : Shape{2, 3, 6, 9};
    expect_same(deterministic_pooling(), "aten::adaptive_avg_pool" + std::to_string(bins.size()) + "d",
                [&](const Leaf& leaf) { return Stack{leaf(shape), bins}; });
  }
}

// Rounded values tie in most windows, and a tie decides where the gradient goes.
TEST(Substitutes, PoolClipsWithTheSameTies) {
  const std::vector<Stack> settings{{Shape{1, 3, 3}, Shape{1, 2, 2}, Shape{0, 1, 1}, Shape{1}, false},
                                    {Shape{2}, Shape{}, Shape{0}, Shape{1}, true},
                                    {Shape{3, 2, 3}, Shape{2, 1, 2}, Shape{1, 0, 1}, Shape{2, 1, 1}, false}};
  for (const Shape& shape : {Shape{2, 3, 7, 5, 8}, {3, 7, 5, 8}}) {
    for (const Stack& setting : settings) {
      expect_same(deterministic_pooling(), "aten::max_pool3d", [&](const Leaf& leaf) {
        Stack stack = setting;
        const at::Tensor x = leaf(shape);
        stack.insert(stack.begin(), x.detach().round() + (x - x.detach()));
        return stack;
      });
    }
  }
}

}  // namespace
}  // namespace lockstep
