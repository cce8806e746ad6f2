#include "worker/compile/inductor/cut.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "worker/compile/causal_masks.h"
#include "worker/compile/half_weights.h"
#include "worker/compile/inductor/block.h"
#include "worker/compile/labelled_logits.h"
#include "worker/compile/segments.h"
#include "worker/graph/aliases.h"
#include "worker/graph/excerpt.h"
#include "worker/graph/prune.h"
#include "worker/graph/uses.h"

namespace lockstep::inductor {
namespace {

// A block with fewer kernels has too little to fuse to be worth compiling.
constexpr std::int64_t kLeastKernels = 3;

bool has_tag(const Node& node, at::Tag tag) {
  const std::size_t dot = node.op.find('.');
  const auto found = c10::Dispatcher::singleton().findSchema(
      {node.op.substr(0, dot), dot == std::string::npos ? "" : node.op.substr(dot + 1)});
  return found && found->hasTag(tag);
}

bool is_on_sizes(const Node& node) {
  return node.op.starts_with("python::") || node.op.starts_with("aten::sym_") ||
         node.op == "aten::_assert_scalar";
}

// Returns whether the node gives a number, or a tensor's shape, that depends on the values in its inputs.
bool depends_on_data(const Graph& graph, const Node& node) {
  if (node.op == "aten::where" || node.op == "aten::nonzero_numpy") return true;  // These two lack the tags.
  if (node.op != "aten::index.Tensor" && !node.op.starts_with("aten::index_put"))
    return has_tag(node, at::Tag::data_dependent_output) || has_tag(node, at::Tag::dynamic_output_shape);
  return std::ranges::any_of(values_in(node.arguments.at(1)), [&](Value index) {
    return graph.types.contains(index.index) && graph.types.at(index.index).type == Element::kBool;
  });
}

class Cutter {
 public:
  Cutter(BoundGraph& bound, const CompileOptions& options)
      : bound_(bound),
        given_(bound.graph),
        options_(options),
        aliases_(given_, bound.operators),
        uses_(given_) {
    std::vector<Value> surprises;
    for (const Node& node : given_.nodes) {
      if (depends_on_data(given_, node) && !node.op.starts_with("aten::index_put"))
        std::ranges::copy(node.outputs, std::back_inserter(surprises));
    }
    follows_data_ = computed_from(given_, surprises);
    if (takes_varying_shapes(given_)) std::ranges::copy(given_.inputs, std::back_inserter(surprises));
    varies_ = computed_from(given_, surprises);
  }

  void run() {
    std::set<std::size_t> borders;
    for (const auto* modules : {&options_.blocks, &options_.recomputed}) {
      for (const Segment& call : calls_of(given_, *modules)) borders.insert({call.begin, call.end});
    }
    bound_.graph.nodes.clear();
    for (int number = 0; number < std::ssize(given_.nodes); ++number) {
      const Node& node = given_.nodes[number];
      if (borders.contains(number)) close();
      if (may_go_first(node)) {
        bound_.graph.nodes.push_back(node);
      } else if (can_compile(node)) {
        open_.push_back(number);
      } else {
        close();
        bound_.graph.nodes.push_back(node);
        if (is_worth_naming(node))
          left_.push_back(node.module.empty() ? node.op : fmt::format("{} in '{}'", node.op, node.module));
      }
    }
    close();
    left_.erase(std::ranges::unique(left_).begin(), left_.end());
    if (!left_.empty()) options_.code_cache->note_interpreted(some_of(left_, 4));
  }

 private:
  bool is_inside(int node) const { return std::ranges::binary_search(open_, node); }
  bool is_made_inside(Value value) const { return is_inside(uses_.producer(value)); }

  // Returns whether the node may run ahead of the open block, so that it does not cut the block.
  bool may_go_first(const Node& node) const {
    const bool is_pure = is_on_sizes(node) || node.op == kUpcast || node.op.starts_with(kMaskUnlessCausal);
    return is_pure && std::ranges::none_of(node.inputs(), [&](Value value) { return is_made_inside(value); });
  }

  bool can_compile(const Node& node) const {
    // A number that comes from the data would be baked into the generated code.
    const auto is_number_from_data = [&](Value value) {
      if (!follows_data_[value.index] || uses_.producer(value) < 0) return false;
      const Node& maker = given_.nodes[uses_.producer(value)];
      return is_on_sizes(maker) || has_tag(maker, at::Tag::data_dependent_output);
    };
    // Inductor sums an embedding's gradient with atomic additions, in no fixed order.
    return !bound_.operators.contains(node.op) && node.op != "aten::embedding" && !node.outputs.empty() &&
           !depends_on_data(given_, node) && !has_tag(node, at::Tag::inplace_view) &&
           std::ranges::none_of(node.inputs(), is_number_from_data);
  }

  static bool is_worth_naming(const Node& node) {
    return !node.outputs.empty() && !is_on_sizes(node) && node.op != "aten::embedding" &&
           node.op != kLinearCrossEntropy;
  }

  bool has_enough_kernels() const {
    return std::ranges::count_if(open_, [&](int number) {
             const Node& node = given_.nodes[number];
             const bool is_view =
                 aliases_.root(node.outputs[0]) != node.outputs[0] && aliases_.written_by(number).empty();
             return !is_on_sizes(node) && !is_view;
           }) >= kLeastKernels;
  }

  std::vector<Value> values_read_later() const {
    std::vector<Value> values;
    for (const int number : open_) {
      for (const Value value : given_.nodes[number].outputs) {
        if (!std::ranges::all_of(uses_.readers(value), [&](int reader) { return is_inside(reader); }))
          values.push_back(value);
      }
    }
    return values;
  }

  // Returns the open block's last node that writes to the value's memory, or null.
  const Node* writer_to(Value value) const {
    for (const int number : std::views::reverse(open_)) {
      const Node& node = given_.nodes[number];
      const bool only_reads = node.op == "aten::batch_norm" && argument_as<bool>(node, 5) == false;
      if (!only_reads && std::ranges::count(aliases_.written_by(number), aliases_.root(value)) > 0)
        return &node;
    }
    return nullptr;
  }

  bool is_written_later(Value value) const { return aliases_.last_write(value) > open_.back(); }

  // Returns why the block can't be compiled. Generated code returns only tensors, which never share memory.
  std::optional<std::string> obstacle(const std::vector<Value>& inputs,
                                      const std::vector<Value>& outputs) const {
    const auto sharers = [&](const std::vector<Value>& values, Value value) {
      return std::ranges::count(values, aliases_.root(value),
                                [&](Value other) { return aliases_.root(other); });
    };
    for (const Value value : inputs) {
      if (writer_to(value) != nullptr && sharers(inputs, value) > 1)
        return "it writes to memory that it is given twice";
    }
    for (const Value value : outputs) {
      if (is_on_sizes(given_.nodes[uses_.producer(value)])) return "it gives a size";
      if (is_written_later(value) && sharers(inputs, value) + sharers(outputs, value) > 1)
        return "it gives a view that is written to";
    }
    return std::nullopt;
  }

  // Returns the innermost cut module that contains the open block, or "" if it lies between such modules.
  std::string module_of_open_block() const {
    std::string found;
    for (const auto* modules : {&options_.blocks, &options_.recomputed}) {
      for (const std::string& module : *modules) {
        const auto is_within = [&](int number) {
          return (given_.nodes[number].module + ".").starts_with(module + ".");
        };
        if (module.size() > found.size() && std::ranges::any_of(open_, is_within)) found = module;
      }
    }
    return found;
  }

  std::string name_of_open_block() const {
    const auto place = [&](int number) {
      const Node& node = given_.nodes[number];
      return node.module.empty() ? node.op : fmt::format("'{}'", node.module);
    };
    const std::string module = module_of_open_block();
    return module.empty() ? fmt::format("{} to {}", place(open_.front()), place(open_.back()))
                          : fmt::format("'{}'", module);
  }

  // The block returns the new values of the inputs that it mutates, and nodes after it copy them back.
  void add_block(Excerpt excerpt, std::vector<Value> outputs) {
    Block::Description block{.name = name_of_open_block()};
    for (const Value value : outputs) block.overwritten.outputs.push_back(is_written_later(value));
    std::vector<Node> copies;
    const std::string module = module_of_open_block();
    for (int i = 0; const Value value : excerpt.inputs) {
      block.variations.push_back({varies_[value.index], shape_in(given_, value)});
      // A second forward may come before backward, and write to a buffer again.
      block.overwritten.tensors.push_back(aliases_.last_write(value) >=
                                          (uses_.producer(aliases_.root(value)) < 0 ? 0 : open_.front()));
      if (const Node* writer = writer_to(value)) {
        excerpt.graph.outputs.push_back({i});
        block.overwritten.outputs.push_back(false);
        copies.push_back({"aten::copy_",
                          {value, outputs.emplace_back(bound_.graph.new_value())},
                          {bound_.graph.new_value()},
                          module,
                          writer->without_gradient});
      }
      ++i;
    }
    block.graph = without_side_effects(std::move(excerpt.graph));

    const std::string op = fmt::format("lockstep::compiled.{}", block_count_++);
    const bool random = draws_noise(block.graph);
    const auto runner = std::make_shared<Block>(std::move(block), options_.code_cache, options_.weights);
    bound_.operators[op] = {.call = [runner](Stack& stack) { runner->call(stack); }, .random = random};
    bound_.graph.nodes.push_back({op, {excerpt.inputs.begin(), excerpt.inputs.end()}, outputs, module});
    std::ranges::move(copies, std::back_inserter(bound_.graph.nodes));
  }

  void close() {
    if (has_enough_kernels()) {
      const std::vector<Value> outputs = values_read_later();
      const Excerpt excerpt(given_, open_, outputs);
      if (const auto why = obstacle(excerpt.inputs, outputs)) {
        left_.push_back(fmt::format("{} ({})", name_of_open_block(), *why));
      } else if (!outputs.empty()) {
        add_block(excerpt, outputs);
        open_.clear();
      }
    }
    for (const int number : std::exchange(open_, {})) bound_.graph.nodes.push_back(given_.nodes[number]);
  }

  BoundGraph& bound_;
  const Graph given_;
  const CompileOptions& options_;
  Aliases aliases_;
  Uses uses_;
  std::vector<bool> follows_data_;  // Each value is marked if it follows a node that depends_on_data().
  std::vector<bool> varies_;        // This also marks the values that follow inputs of varying shape.
  std::vector<int> open_;           // nodes of the block that is still growing
  int block_count_ = 0;
  std::vector<std::string> left_;  // These nodes and blocks are left to the interpreter.
};

}  // namespace

void cut_into_blocks(BoundGraph& bound, const CompileOptions& options) { Cutter(bound, options).run(); }

bool takes_varying_shapes(const Graph& graph) {
  return std::ranges::any_of(graph.inputs, [&](Value input) {
    const Shape shape = shape_in(graph, input);
    return !shape.empty() && std::count(shape.begin() + 1, shape.end(), -1) > 0;
  });
}

}  // namespace lockstep::inductor
