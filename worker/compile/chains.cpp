#include "worker/compile/chains.h"

#include <algorithm>
#include <set>

#include "base/names.h"
#include "worker/compile/fusible.h"
#include "worker/graph/aliases.h"
#include "worker/graph/uses.h"

namespace lockstep {
namespace {

// The blocks of a longer chain's derivative would not fit the L1 cache.
constexpr std::size_t kMostChainNodes = 12;

// The listed operators never return an operand, which some others do without declaring it in their schema.
bool makes_new_tensor(const Node& node) {
  constexpr std::array kMakers{"*::conv*",     "*::linear*", "aten::*mm",         "aten::matmul",
                               "aten::*pool*", "aten::cat",  "*::sync_batch_norm"};
  const std::optional<Fusible> fusible = as_fusible(node);
  if (fusible) return fusible->kind != Fusible::Kind::kConversion && !fusible->in_place;
  return std::ranges::any_of(kMakers, [&](const char* pattern) { return matches(node.op, pattern); });
}

class ChainFinder {
 public:
  ChainFinder(const Graph& graph, const BoundOperators& bound)
      : graph_(graph), bound_(bound), aliases_(graph, bound), uses_(graph) {
    for (int number = 0; number < std::ssize(graph.nodes); ++number) free_.push_back(fusible(number));
  }

  std::vector<Chain> find() {
    std::vector<Chain> chains;
    for (int last = static_cast<int>(free_.size()); last-- > 0;) {
      if (!free_[last]) continue;
      const Chain chain = grow_from(last);
      if (!is_worth_it(chain)) continue;
      for (const int member : chain.nodes) free_[member].reset();
      chains.push_back(chain);
    }
    return chains;
  }

 private:
  // A graph that was written in C++ has no types, so its chains check them at run time.
  bool may_be_floating_tensor(Value value) const {
    if (const auto type = graph_.types.find(value.index); type != graph_.types.end())
      return at::isFloatingType(scalar_type(type->second.type));
    if (uses_.producer(value) < 0) return true;
    const c10::FunctionSchema* schema = operator_of(graph_.nodes[uses_.producer(value)], bound_).schema;
    return schema != nullptr && std::ranges::all_of(schema->returns(), [](const c10::Argument& result) {
             return result.type()->isSubtypeOf(*c10::TensorType::get()) ||
                    result.type()->isSubtypeOf(*c10::ListType::ofTensors());
           });
  }

  // Returns whether only the value's one reader can see its memory, so that a write may go elsewhere.
  bool is_private(Value value) const {
    if (uses_.producer(value) < 0 || uses_.readers(value).size() != 1) return false;
    const Node& producer = graph_.nodes[uses_.producer(value)];
    const std::optional<Fusible> kind = as_fusible(producer);
    return kind && kind->in_place ? is_private(producer.inputs()[0]) : makes_new_tensor(producer);
  }

  // A chain reads its inputs late, and again in backward, so they must keep their values.
  std::optional<Fusible> fusible(int number) const {
    const Node& node = graph_.nodes[number];
    const std::optional<Fusible> found = as_fusible(node);
    if (!found) return std::nullopt;
    std::vector<Value> inputs = node.inputs();
    if (!std::ranges::all_of(inputs, [&](Value input) { return may_be_floating_tensor(input); }))
      return std::nullopt;
    if (found->kind == Fusible::Kind::kNormalisation)
      inputs.resize(inputs.size() - normalisation_of(node).running.size());
    if (found->in_place && !is_private(inputs[0])) return std::nullopt;
    const bool kept = std::all_of(inputs.begin() + (found->in_place ? 1 : 0), inputs.end(),
                                  [&](Value input) { return aliases_.last_write(input) < number; });
    return kept ? found : std::nullopt;
  }

  bool may_join(int number, const Chain& chain) const {
    const Node& node = graph_.nodes[number];
    const int end = chain.nodes.front();
    const Node& last = graph_.nodes[end];
    const auto is_inner = [&](int reader) {
      return std::ranges::count(chain.nodes, reader) > 0 && reader != chain.normalisation;
    };
    if (!std::ranges::all_of(uses_.readers(node.outputs[0]), is_inner) ||
        node.without_gradient != last.without_gradient || node.without_autocast != last.without_autocast ||
        shape_in(graph_, node.outputs[0]) != shape_in(graph_, last.outputs[0]))
      return false;
    if (!is(number, Fusible::Kind::kNormalisation)) return true;
    // A BatchNorm that is called twice must update its running statistics in the original order.
    return !chain.normalisation &&
           std::ranges::all_of(normalisation_of(node).running, [&](std::size_t position) {
             return std::ranges::none_of(uses_.readers(std::get<Value>(node.arguments[position])),
                                         [&](int reader) { return reader > number && reader <= end; });
           });
  }

  // Nodes are visited from last to first, so that all of a node's readers are decided before it.
  Chain grow_from(int last) const {
    Chain chain;
    for (std::set<int, std::greater<>> next{last}; !next.empty() && chain.nodes.size() < kMostChainNodes;) {
      const int number = next.extract(next.begin()).value();
      if (number < 0 || !free_[number] || (number != last && !may_join(number, chain))) continue;
      chain.nodes.push_back(number);
      if (is(number, Fusible::Kind::kNormalisation)) chain.normalisation = number;
      for (const Value input : graph_.nodes[number].inputs()) next.insert(uses_.producer(input));
    }
    std::ranges::reverse(chain.nodes);
    return chain;
  }

  bool is(int number, Fusible::Kind kind) const {
    const std::optional<Fusible>& node = free_[number];
    return node && node->kind == kind;
  }

  bool is_worth_it(const Chain& chain) const {
    const auto count = [&](Fusible::Kind kind) {
      return std::ranges::count_if(chain.nodes, [&](int number) { return is(number, kind); });
    };
    return chain.normalisation || count(Fusible::Kind::kCostly) > 0 || count(Fusible::Kind::kCheap) > 1;
  }

  const Graph& graph_;
  const BoundOperators& bound_;
  Aliases aliases_;
  Uses uses_;
  std::vector<std::optional<Fusible>> free_;  // A node has an entry if it is fusible and in no chain yet.
};

}  // namespace

std::vector<Chain> find_chains(const Graph& graph, const BoundOperators& bound) {
  return ChainFinder(graph, bound).find();
}

}  // namespace lockstep
