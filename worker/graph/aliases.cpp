#include "worker/graph/aliases.h"

#include <numeric>

namespace lockstep {

Aliases::Aliases(const Graph& graph, const BoundOperators& bound)
    : roots_(graph.value_count), last_write_(graph.value_count, -1) {
  std::iota(roots_.begin(), roots_.end(), 0);
  for (const Node& node : graph.nodes) {
    std::vector<Value>& written = written_.emplace_back();
    const auto op = bound.contains(node.op) ? bound.at(node.op) : find_operator(node.op);
    if (!op || op->schema == nullptr) continue;
    const auto& formals = op->schema->arguments();
    const bool returns_alias =
        !op->schema->returns().empty() && op->schema->returns()[0].alias_info() != nullptr;
    for (std::size_t i = 0; i < std::min(formals.size(), node.arguments.size()); ++i) {
      const c10::AliasInfo* alias = formals[i].alias_info();
      // The schemas of the normalisations don't admit that they change their statistics.
      const bool writes = (alias != nullptr && alias->isWrite()) || formals[i].name().starts_with("running_");
      for (const Value value : values_in(node.arguments[i])) {
        if (writes) {
          written.push_back(root(value));
          last_write_[root(value).index] = std::ssize(written_) - 1;
        }
        if (alias == nullptr || !returns_alias) continue;
        for (const Value output : node.outputs) roots_[output.index] = root(value).index;
      }
    }
  }
}

}  // namespace lockstep
