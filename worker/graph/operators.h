#pragma once

#include <ATen/core/function_schema.h>

#include <functional>
#include <optional>

#include "worker/graph/graph.h"

namespace lockstep {

// An operator's arguments, which a call replaces with its results.
using Stack = std::vector<c10::IValue>;

// Called after each node has run, with its results.
using NodeObserver = std::function<void(const Node&, const Stack&)>;

struct Operator {
  std::function<void(Stack&)> call;
  const c10::FunctionSchema* schema = nullptr;  // null if it takes any arguments, and writes to none
  bool random = false;
  bool pointwise = false;

  std::optional<std::size_t> position_of(std::string_view argument) const;
};

// Operators that need more than their arguments, such as a communicator, and so can't live in the dispatcher.
using BoundOperators = std::map<std::string, Operator>;

// From LibTorch's dispatcher, or "python::floordiv" and the like.
std::optional<Operator> find_operator(const std::string& name);

// Whether it gives other numbers each time, from the same arguments.
bool draws(const Node& node, const Operator& op);
bool draws_noise(const Graph& graph);

// The same as find_operator(), or bad input that names the node's module.
Operator operator_of(const Node& node);
// The bound one, if there is one of that name.
Operator operator_of(const Node& node, const BoundOperators& bound);

}  // namespace lockstep
