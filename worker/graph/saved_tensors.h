#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace lockstep {

// This class mirrors torch.autograd.graph.saved_tensors_hooks. While it lives, autograd passes `pack` each
// tensor that this thread saves for backward, and keeps the returned function in its place.
class SavedTensorsHooks {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  explicit SavedTensorsHooks(Pack pack);
  SavedTensorsHooks(const SavedTensorsHooks&) = delete;
  SavedTensorsHooks& operator=(const SavedTensorsHooks&) = delete;
  ~SavedTensorsHooks();

 private:
  Pack pack_;
  const Pack* outer_;
};

// Hooks turn off autograd's check for in-place writes, so KeptTensor repeats that check.
class KeptTensor {
 public:
  explicit KeptTensor(const at::Tensor& tensor) : tensor_(tensor.detach()), version_(tensor._version()) {}

  const at::Tensor& get() const {
    TORCH_CHECK(tensor_._version() == version_, "a tensor that backward needs has been changed in place");
    return tensor_;
  }

 private:
  at::Tensor tensor_;
  std::int64_t version_;
};

}  // namespace lockstep
