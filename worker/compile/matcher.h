#pragma once

#include "worker/graph/aliases.h"
#include "worker/graph/uses.h"

namespace lockstep {

// A Matcher walks from a result to its operands to recognise a formula. A failed step returns kNone, which
// later steps pass on. It keeps a reference to the graph, whose nodes may change in place.
class Matcher {
 public:
  static constexpr Value kNone{};

  Matcher(const Graph& graph, const BoundOperators& bound)
      : graph_(graph), aliases_(graph, bound), uses_(graph) {}

  const Uses& uses() const { return uses_; }
  const Aliases& aliases() const { return aliases_; }
  Shape shape_of(Value value) const { return shape_in(graph_, value); }
  // Compares the exported types, which mixed precision and --dtype may change at run time.
  bool have_one_type(Value a, Value b) const;

  // Returns the producer of `result` if it is an `op` with at most `most_arguments` that runs with gradients
  // enabled, and nothing writes to `result` later. Returns null otherwise.
  const Node* call(Value result, std::string_view op, std::size_t most_arguments = 2) const;
  // Returns an argument of the node that call() finds, or kNone if that argument is written to later.
  Value operand(Value result, std::string_view op, std::size_t position,
                std::size_t most_arguments = 2) const;
  // Returns the first operand of the `op` that produces `result`, if the second operand is `number`.
  Value beside(Value result, std::string_view op, double number) const;
  // Skips a conversion to the type that the value had already when it was exported.
  Value before_conversion(Value value) const;

 private:
  const Graph& graph_;
  Aliases aliases_;
  Uses uses_;
};

}  // namespace lockstep
