#pragma once

#include "worker/core/tensors.h"
#include "worker/kernels/formula.h"

namespace lockstep {

// A Layout is a shape and the order of its dimensions in memory. A formula traverses it in that order.
class Layout {
 public:
  explicit Layout(const at::Tensor& like);

  const Shape& sizes() const { return sizes_; }
  // Returns the dimensions, innermost first.
  const Shape& order() const { return order_; }
  // Allocates a dense tensor in this layout's order. `shape` must broadcast to sizes().
  at::Tensor empty(at::IntArrayRef shape, at::ScalarType type) const;

 private:
  Shape sizes_;
  Shape order_;
};

// Wanted names a step of a formula whose result evaluate() must return.
struct Wanted {
  int step;
  // If set, the step is summed to this shape, as a broadcast operand's gradient is, and given in float64.
  std::optional<Shape> summed_to;
  at::Tensor into;  // If defined, this earlier result is overwritten, so no later step may read it.
};

// Evaluates the wanted steps in one pass over memory. The inputs are CPU tensors, all float32 or all float64,
// that broadcast to the layout, which must not be empty. Inputs that no wanted step needs may be undefined.
// The same key gives the same noise.
Tensors evaluate(const Formula& formula, const Layout& layout, const Tensors& inputs,
                 const std::vector<Wanted>& wanted, std::uint64_t key = 0);

// Draws a key from LibTorch's generator, which the trainer seeds for each step and a recomputation rewinds.
std::uint64_t draw_noise_key();

}  // namespace lockstep
