#include "worker/graph/aliases.h"

#include <numeric>

namespace lockstep {
namespace {

// The normalisations' schemas do not declare that they change their running statistics.
bool writes_to(const c10::Argument& formal) {
  const c10::AliasInfo* alias = formal.alias_info();
  return (alias != nullptr && alias->isWrite()) || formal.name().starts_with("running_");
}

// type_as returns its input if that already has the type, although its schema declares no alias.
bool may_return(const c10::FunctionSchema& schema, std::size_t position) {
  if (schema.name() == "aten::type_as") return position == 0;
  return !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr &&
         schema.arguments()[position].alias_info() != nullptr;
}

}  // namespace

Aliases::Aliases(const Graph& graph, const BoundOperators& bound)
    : roots_(graph.value_count), last_write_(graph.value_count, -1) {
  std::iota(roots_.begin(), roots_.end(), 0);
  for (const Node& node : graph.nodes) {
    std::vector<Value>& written = written_.emplace_back();
    const auto op = bound.contains(node.op) ? bound.at(node.op) : find_operator(node.op);
    if (!op || op->schema == nullptr) continue;
    const auto& formals = op->schema->arguments();
    for (std::size_t i = 0; i < std::min(formals.size(), node.arguments.size()); ++i) {
      for (const Value value : values_in(node.arguments[i])) {
        if (writes_to(formals[i])) {
          written.push_back(root(value));
          last_write_[root(value).index] = std::ssize(written_) - 1;
        }
        if (!may_return(*op->schema, i)) continue;
        for (const Value output : node.outputs) roots_[output.index] = root(value).index;
      }
    }
  }
}

}  // namespace lockstep
