#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <numeric>

#include "base/random.h"
#include "worker/core/tensors.h"

namespace lockstep {

// Compares with LibTorch in float64, on one of the instruction sets that this processor has.
class AgainstLibTorch : public ::testing::TestWithParam<std::int64_t> {
 public:
  using Function = std::function<at::Tensor(const Tensors&)>;

  static auto instruction_sets() { return ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()); }
  static std::string name_of(const ::testing::TestParamInfo<std::int64_t>& target) {
    return hwy::TargetName(target.param);
  }

 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  std::int64_t any(std::int64_t low, std::int64_t high) { return low + random.below(high - low + 1); }
  bool coin() { return any(0, 1) == 1; }
  at::MemoryFormat any_format() {
    return coin() ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  }

  at::Tensor noise(at::IntArrayRef shape) {
    const at::Tensor values = at::randn(shape, generator, at::kFloat).to(at::kDouble);
    return shape.size() == 4 ? values.contiguous(any_format()) : values;
  }
  at::Tensor noise_or_none(at::IntArrayRef shape) { return coin() ? noise(shape) : at::Tensor(); }

  // With its dimensions in any order in memory, and at times with gaps.
  at::Tensor strided_noise(const Shape& shape) {
    Shape order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    for (std::int64_t i = 1; i < std::ssize(order); ++i) std::swap(order[i], order[any(0, i)]);
    Shape strides(shape.size());
    std::int64_t length = any(0, 5) == 0 ? 2 : 1;
    for (const std::int64_t d : order)
      strides[d] = std::exchange(length, (length * shape[d]) + (any(0, 3) == 0 ? 3 : 0));
    return noise({length}).as_strided(shape, strides);
  }

  // The results, and the gradients of the floating inputs. With `freezes`, about a fourth of those need none.
  void compare(const Function& ours, const Function& theirs, const Tensors& inputs, bool freezes = false) {
    at::set_num_threads(static_cast<int>(any(1, 3)));
    std::vector<bool> trained;
    for (const at::Tensor& input : inputs)
      trained.push_back(input.defined() && input.is_floating_point() && (!freezes || any(0, 3) > 0));
    const at::Tensor gradient = strided_noise(theirs(copies_of(inputs, at::kDouble)).sizes().vec());
    const Tensors expected = run(theirs, copies_of(inputs, at::kDouble), trained, gradient);
    for (const auto& [type, tolerance] : {std::pair(at::kDouble, 1e-13), {at::kFloat, 1e-5}}) {
      const Tensors actual = run(ours, copies_of(inputs, type), trained, copies_of({gradient}, type)[0]);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        ASSERT_EQ(actual[i].defined(), expected[i].defined()) << "result " << i;
        if (!expected[i].defined()) continue;
        ASSERT_EQ(actual[i].sizes(), expected[i].sizes());
        ASSERT_LE((actual[i] - expected[i]).abs().max().item<double>(),
                  tolerance * (1 + expected[i].abs().max().item<double>()))
            << "result " << i << " in " << type << " of " << inputs[0].sizes() << " by "
            << inputs[0].strides();
      }
    }
  }

  Random random{Purpose::kGeneratedData, {}};
  at::Generator generator = at::detail::createCPUGenerator(1);

 private:
  // With the same strides.
  static Tensors copies_of(Tensors tensors, at::ScalarType type) {
    for (at::Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.is_floating_point())
        tensor = tensor.new_empty_strided(tensor.sizes(), tensor.strides(), type).copy_(tensor);
    }
    return tensors;
  }

  // The result, and then the gradients.
  static Tensors run(const Function& function, const Tensors& inputs, const std::vector<bool>& trained,
                     const at::Tensor& gradient) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (trained[i]) inputs[i].set_requires_grad(true);
    }
    Tensors results{function(inputs)};
    if (results[0].requires_grad()) results[0].backward(gradient);
    for (const at::Tensor& input : inputs) {
      if (input.requires_grad()) results.push_back(input.grad());
    }
    return results;
  }
};

}  // namespace lockstep
