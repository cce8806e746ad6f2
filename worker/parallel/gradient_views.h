#pragma once

#include <unordered_map>
#include <vector>

#include "worker/kernels/gradient_buffers.h"
#include "worker/parallel/step_sums.h"

namespace lockstep {

// GradientViews locate each leaf's gradient in a StepSums, and track what has reached it since reset(). A
// leaf's number is slot x chunks + chunk.
class GradientViews {
 public:
  GradientViews(const ParameterStore& store, const StepSums& sums);

  std::size_t size() const { return leaves_.size(); }
  const at::Tensor& operator[](std::size_t leaf) const { return leaves_[leaf].gradient; }
  // Returns whether accumulate() has written to the leaf's view.
  bool has_begun(std::size_t leaf) const { return leaves_[leaf].begun; }

  void reset();
  // While the result lives, this thread's CPU kernels write straight to the views that hold nothing yet.
  GradientBuffers lend_to_kernels();
  // Adds one micro-batch's gradient.
  void accumulate(std::size_t leaf, const at::Tensor& given);
  // Zeroes the view of a leaf that got no gradient, and marks the leaf as unused.
  void mark_unused(std::size_t leaf) const;

 private:
  struct Leaf {
    at::Tensor gradient;
    at::Tensor used;
    bool begun = false;
    bool lent = false;
  };

  at::Tensor used_;
  std::vector<Leaf> leaves_;
  std::unordered_map<const void*, std::size_t> leaf_at_;  // keyed by the parameter's address; CPU only
};

}  // namespace lockstep
