#pragma once

#include "worker/graph/aliases.h"
#include "worker/graph/uses.h"

namespace lockstep {

// Walks from a result to its operands, to recognise a formula. Each step passes on the kNone of one that did
// not match. It refers to the graph, whose nodes may change in place.
class Matcher {
 public:
  static constexpr Value kNone{};

  Matcher(const Graph& graph, const BoundOperators& bound)
      : graph_(graph), aliases_(graph, bound), uses_(graph) {}

  const Uses& uses() const { return uses_; }
  const Aliases& aliases() const { return aliases_; }
  Shape shape_of(Value value) const { return shape_in(graph_, value); }
  // As exported. Mixed precision and --dtype may change that.
  bool have_one_type(Value a, Value b) const;

  // The node that makes `result`, if it is an `op` with at most so many arguments, which records gradients,
  // and if nothing writes to `result` later.
  const Node* call(Value result, std::string_view op, std::size_t most_arguments = 2) const;
  // An argument of that, unless it is written to later.
  Value operand(Value result, std::string_view op, std::size_t position,
                std::size_t most_arguments = 2) const;
  // The first operand, if the second is `number`.
  Value beside(Value result, std::string_view op, double number) const;
  // Skips a conversion to the type that the value had already when it was exported.
  Value before_conversion(Value value) const;

 private:
  const Graph& graph_;
  Aliases aliases_;
  Uses uses_;
};

}  // namespace lockstep
