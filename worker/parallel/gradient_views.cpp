#include "worker/parallel/gradient_views.h"

#include <c10/core/GradMode.h>

#include <utility>

namespace lockstep {

GradientViews::GradientViews(const ParameterStore& store, const StepSums& sums) : used_(sums.used) {
  for (std::size_t slot = 0; slot < store.slots().size(); ++slot) {
    for (const auto& [parameter, members] : store.leaves(slot)) {
      if (sums.flat.is_cpu() && parameter.numel() > 0) leaf_at_[parameter.const_data_ptr()] = leaves_.size();
      leaves_.push_back({store.slots()[slot].view_in(sums.flat, members),
                         used_[static_cast<std::int64_t>(slot)].narrow(0, members.begin, members.size)});
    }
  }
}

void GradientViews::reset() {
  for (Leaf& leaf : leaves_) leaf.begun = leaf.lent = false;
  used_.fill_(1);
}

GradientBuffers GradientViews::lend_to_kernels() {
  return GradientBuffers([this](const void* parameter) {
    const auto found = leaf_at_.find(parameter);
    if (found == leaf_at_.end()) return at::Tensor();
    Leaf& leaf = leaves_[found->second];
    return leaf.begun || std::exchange(leaf.lent, true) ? at::Tensor() : leaf.gradient;
  });
}

void GradientViews::accumulate(std::size_t leaf, const at::Tensor& given) {
  if (!given.defined()) return;
  const c10::AutoGradMode no_grad(false);
  const at::Tensor gradient = dense_and_real(given);
  const at::Tensor& view = leaves_[leaf].gradient;
  if (std::exchange(leaves_[leaf].begun, true)) {
    view.add_(gradient);
  } else if (gradient.const_data_ptr() != view.const_data_ptr()) {
    // A kernel may have written the gradient into the view already.
    view.copy_(gradient);
  }
}

void GradientViews::mark_unused(std::size_t leaf) const {
  leaves_[leaf].gradient.zero_();
  leaves_[leaf].used.zero_();
}

}  // namespace lockstep
