#pragma once

#include "worker/core/tensors.h"
#include "worker/kernels/formula.h"

namespace lockstep {

// A shape, and the order of its dimensions in memory, which is the order in which a formula goes through it.
class Layout {
 public:
  explicit Layout(const at::Tensor& like);

  const Shape& sizes() const { return sizes_; }
  // Innermost first.
  const Shape& order() const { return order_; }
  // Dense and in this order. `shape` must broadcast to sizes().
  at::Tensor empty(at::IntArrayRef shape, at::ScalarType type) const;

 private:
  Shape sizes_;
  Shape order_;
};

// What to keep of one step of a formula.
struct Wanted {
  int step;
  // If set, the step is summed to this shape, as a broadcast operand's gradient is, and given in float64.
  std::optional<Shape> summed_to;
  at::Tensor into;  // if defined, an earlier result to overwrite; no later step may read it
};

// In one pass over memory. The inputs are all float32 or all float64, on the CPU, and broadcast to the
// layout, which is not empty. Those that no wanted step needs may be undefined. The same key gives the same
// noise.
Tensors evaluate(const Formula& formula, const Layout& layout, const Tensors& inputs,
                 const std::vector<Wanted>& wanted, std::uint64_t key = 0);

// From LibTorch's generator, which the trainer seeds for each step and a recomputation rewinds.
std::uint64_t draw_noise_key();

}  // namespace lockstep
