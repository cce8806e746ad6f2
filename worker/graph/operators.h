#pragma once

#include <ATen/core/function_schema.h>

#include <functional>
#include <optional>

#include "worker/graph/graph.h"

namespace lockstep {

// A Stack holds an operator's arguments, which a call replaces with its results.
using Stack = std::vector<c10::IValue>;

// A NodeObserver is called with each node's results after the node has run.
using NodeObserver = std::function<void(const Node&, const Stack&)>;

struct Operator {
  std::function<void(Stack&)> call;
  const c10::FunctionSchema* schema = nullptr;  // Without a schema, any arguments fit and none is written to.
  bool random = false;
  bool pointwise = false;

  std::optional<std::size_t> position_of(std::string_view argument) const;
};

// Bound operators need state besides their arguments, such as a communicator, so the dispatcher lacks them.
using BoundOperators = std::map<std::string, Operator>;

// Looks `name` up in LibTorch's dispatcher, or among Python's arithmetic, such as "python::floordiv".
std::optional<Operator> find_operator(const std::string& name);

// Returns whether the node draws random numbers.
bool draws(const Node& node, const Operator& op);
bool draws_noise(const Graph& graph);

// Works like find_operator(), but throws bad input that names the node's module if there is no operator.
Operator operator_of(const Node& node);
// Prefers the bound operator of the node's name, if there is one.
Operator operator_of(const Node& node, const BoundOperators& bound);

}  // namespace lockstep
