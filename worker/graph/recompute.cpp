#include "worker/graph/recompute.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "worker/core/parallel_for.h"
#include "worker/graph/saved_tensors.h"

namespace lockstep {
namespace {

// A Recomputation is one call of a segment. Autograd's saved tensors own it, and it does not own them.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(const Segment& segment, const Stack& values, at::Device device, SegmentRunner run)
      : run_(std::move(run)), value_count_(values.size()) {
    for (const auto [value, is_overwritten] : segment.inputs) {
      const c10::IValue& given = values[value.index];
      Input& input = inputs_.emplace_back(value, is_overwritten, given.isTensor() ? c10::IValue() : given);
      if (!given.isTensor() || !given.toTensor().defined()) continue;
      input.requires_grad = given.toTensor().requires_grad();
      input.tensor.emplace(is_overwritten ? given.toTensor().detach().clone() : given.toTensor());
    }
    if (!segment.draws) return;
    generator_ = current_generator(device);
    first_random_state_ = generator_.get_state();
  }

  SavedTensorsHooks::Unpack leave_out(const at::Tensor& tensor) {
    const auto slot = std::make_shared<Saved>(tensor.sizes().vec());
    saved_.push_back(slot);
    return [self = shared_from_this(), slot] {
      if (!slot->tensor) self->recompute();
      TORCH_CHECK(slot->tensor, "a recomputation saved fewer tensors than forward did");
      return slot->tensor->get();
    };
  }

 private:
  struct Input {
    Value value;
    bool is_overwritten;
    c10::IValue other;  // `other` holds an input that is not a tensor.
    std::optional<KeptTensor> tensor;
    bool requires_grad = false;  // This flag decides what the operators save.
  };

  // A Saved is freed once backward has passed the operator that saved the tensor.
  struct Saved {
    Shape shape;
    std::optional<KeptTensor> tensor;
  };

  struct AllSaved {};

  Stack take_inputs() {
    Stack values(value_count_);
    for (const Input& input : std::exchange(inputs_, {})) {
      values[input.value.index] = input.other;
      if (!input.tensor) continue;
      const at::Tensor leaf = input.tensor->get().detach().requires_grad_(input.requires_grad);
      // An overwritten input is cloned, since autograd forbids in-place writes to a leaf.
      values[input.value.index] = input.is_overwritten ? leaf.clone() : leaf;
    }
    return values;
  }

  void fill(std::size_t number, const at::Tensor& tensor) {
    if (const auto slot = saved_[number].lock()) {
      TORCH_CHECK(tensor.sizes() == at::IntArrayRef(slot->shape),
                  "a recomputation took another path than forward");
      slot->tensor.emplace(tensor);
    }
    // An operator saves its inputs before it computes, so stopping here often skips the last matrix product.
    if (number + 1 == saved_.size()) throw AllSaved();  // NOLINT(bugprone-std-exception-baseclass)
  }

  void recompute() {
    const at::ThreadLocalStateGuard as_in_forward(forward_state_);
    at::autocast::set_autocast_cache_enabled(false);  // ThreadLocalState does not carry this flag.
    const at::Tensor random_state = generator_.defined() ? generator_.get_state() : at::Tensor();
    const auto restore = c10::make_scope_exit([&] {
      if (generator_.defined()) generator_.set_state(random_state);
    });
    if (generator_.defined()) generator_.set_state(first_random_state_);

    Stack values = take_inputs();
    std::size_t filled = 0;
    const SavedTensorsHooks hooks([&](const at::Tensor& tensor) {
      fill(filled++, tensor);
      return SavedTensorsHooks::Unpack();  // Backward never runs through the recomputed graph.
    });
    try {
      run_(values);
    } catch (const AllSaved&) {
      return;
    }
  }

  SegmentRunner run_;
  std::size_t value_count_;
  std::vector<Input> inputs_;
  at::ThreadLocalState forward_state_;
  at::Generator generator_;  // The generator is defined only if the segment draws random numbers.
  at::Tensor first_random_state_;
  std::vector<std::weak_ptr<Saved>> saved_;  // in the order of saving
};

}  // namespace

void run_checkpointed(const Segment& segment, Stack& values, at::Device device, const SegmentRunner& run) {
  const auto recomputation = std::make_shared<Recomputation>(segment, values, device, run);
  const SavedTensorsHooks hooks([&](const at::Tensor& tensor) { return recomputation->leave_out(tensor); });
  run(values);
}

}  // namespace lockstep
