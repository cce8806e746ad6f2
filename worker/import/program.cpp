#include "worker/import/program.h"

#include <nlohmann/json.hpp>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "worker/core/tensors.h"
#include "worker/graph/operators.h"
#include "worker/graph/uses.h"

namespace lockstep {
namespace {

constexpr int kSchemaMajor = 8;
constexpr std::string_view kAten = "torch.ops.aten.";
constexpr std::string_view kHigherOrder = "torch.ops.higher_order.";
constexpr std::array<std::string_view, 4> kFileOperators{"aten::from_file", "aten::save", "aten::load",
                                                         "aten::_print"};

// These tables are in the order of the export schema's codes, which start at 1.
constexpr std::array kScalarTypes{
    at::kByte,   at::kChar,        at::kShort,        at::kInt,           at::kLong, at::kHalf,    at::kFloat,
    at::kDouble, at::kComplexHalf, at::kComplexFloat, at::kComplexDouble, at::kBool, at::kBFloat16};
constexpr std::array kMemoryFormats{at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast,
                                    at::MemoryFormat::ChannelsLast3d, at::MemoryFormat::Preserve};
constexpr int kStridedLayout = 7;

template <typename Table>
auto decode(const Table& table, const Json& code, std::string_view what) {
  const auto number = code.get<std::size_t>();
  if (number < 1 || number > table.size())
    throw bad_input("it uses {} number {}, which is not supported", what, number);
  return table[number - 1];
}

// The export schema writes a union as an object with one member.
std::pair<std::string, const Json&> only_member(const Json& json) {
  if (!json.is_object() || json.size() != 1) throw bad_input("its graph is damaged");
  return {json.begin().key(), json.begin().value()};
}

double real_of(const Json& json) {
  if (!json.is_string()) return json.get<double>();
  return json == "Infinity" ? INFINITY : json == "-Infinity" ? -INFINITY : NAN;
}

// In a stack such as "L__self__,,Net;L__self__fc,fc,Linear", the path is the last entry's middle field.
std::string module_of(const Json& node) {
  const std::string stack = node.value("metadata", Json::object()).value("nn_module_stack", "");
  const std::string last = stack.substr(stack.rfind(';') + 1);
  const std::size_t begin = last.find(',') + 1;
  return last.substr(begin, last.find(',', begin) - begin);
}

// lockstep.export marks each node in which it replaced autocast's type by the weights' type.
bool follows_autocast(const Json& node) {
  return node.value("metadata", Json::object()).value("custom", "").find("autocast_type") !=
         std::string::npos;
}

std::string operator_name(const std::string& target, const std::string& module) {
  std::string name = "python::" + target.substr(target.rfind('.') + 1);
  if (target.starts_with(kAten)) {
    name = "aten::" + target.substr(kAten.size());
    if (name.ends_with(".default")) name.resize(name.rfind('.'));
    // torch.tensor() leaves these two operators in a graph. Their replacements are equivalent and fusible.
    if (name == "aten::lift_fresh_copy") name = "aten::clone";
    if (name == "aten::detach_") name = "aten::detach";
  } else if (target.starts_with("torch.ops.")) {
    throw bad_input("'{}' uses {}, which is not one of PyTorch's own operators; write it with those", module,
                    target);
  }
  if (std::ranges::count(kFileOperators, name.substr(0, name.find('.'))) > 0)
    throw bad_input("'{}' uses {}, which touches files and is never run; keep such data in a buffer", module,
                    name);
  if (!find_operator(name)) {
    throw bad_input("'{}' uses {}, which this LibTorch does not have; export with PyTorch " TORCH_VERSION,
                    module, target);
  }
  return name;
}

// A Scope holds one graph's names. A region such as no_grad() is a subgraph, whose nodes are inlined.
class Scope {
 public:
  Scope(Program& program, const Json& graph, Element weight_type, Node region = {})
      : program_(program), graph_(graph), weight_type_(weight_type), region_(std::move(region)) {}

  Value define(const std::string& name) {
    const Value value = program_.graph.new_value();
    names_[name] = value;
    const Json& types = graph_.at("tensor_values");
    if (const auto meta = types.find(name); meta != types.end()) {
      if (const auto type = element_of(meta->at("dtype")))
        program_.graph.types[value.index] = {*type, shape_of(meta->at("sizes"))};
    }
    return value;
  }

  // Adds every node except _assert_tensor_metadata, which asserts the exporter's type and device.
  void add_nodes() {
    for (const Json& node : graph_.at("nodes")) {
      const std::string target = node.at("target");
      if (target.starts_with(kHigherOrder)) {
        add_region(node, target.substr(kHigherOrder.size()));
      } else if (target != "torch.ops.aten._assert_tensor_metadata.default") {
        add_node(node, target);
      }
    }
  }

  Argument argument(const Json& json) const {
    const auto [kind, value] = only_member(json);
    if (kind == "as_none") return {};
    if (kind == "as_tensor") return find(value.at("name"));
    if (kind == "as_name") return find(value);
    if (kind == "as_bool") return value.get<bool>();
    if (kind == "as_int") return value.get<std::int64_t>();
    if (kind == "as_float") return real_of(value);
    if (kind == "as_complex") return Complex{real_of(value.at("real")), real_of(value.at("imag"))};
    if (kind == "as_string") return value.get<std::string>();
    if (kind == "as_ints") return value.get<Shape>();
    if (kind == "as_device") return Deferred::kDevice;
    if (kind == "as_layout" && value == kStridedLayout) return static_cast<std::int64_t>(at::kStrided);
    if (kind == "as_memory_format")
      return static_cast<std::int64_t>(decode(kMemoryFormats, value, "memory format"));
    if (kind == "as_scalar_type" && element_of(value) == weight_type_) return Deferred::kWeightType;
    if (kind == "as_scalar_type") return static_cast<std::int64_t>(decode(kScalarTypes, value, "type"));
    if (kind == "as_sym_int" || kind == "as_sym_bool" || kind == "as_sym_float" ||
        kind == "as_optional_tensor")
      return argument(value);
    return list_argument(kind, value);
  }

 private:
  Value find(const std::string& name) const {
    const auto found = names_.find(name);
    if (found == names_.end()) throw bad_input("its graph reads '{}', which nothing has made", name);
    return found->second;
  }

  template <typename Item>
  static std::vector<Item> each(const Json& list, const auto& convert) {
    std::vector<Item> items;
    for (const Json& item : list) items.push_back(convert(item));
    return items;
  }

  Argument list_argument(const std::string& kind, const Json& list) const {
    if (kind == "as_floats") return each<double>(list, real_of);
    if (kind == "as_tensors")
      return each<Value>(list, [&](const Json& item) { return find(item.at("name")); });
    if (kind == "as_optional_tensors") {
      return each<Value>(list, [&](const Json& item) {
        return item.contains("as_none") ? Value() : find(item.at("as_tensor").at("name"));
      });
    }
    if (kind == "as_sym_ints") {
      return each<Size>(list, [&](const Json& item) {
        return item.contains("as_name") ? Size(find(item.at("as_name")))
                                        : Size(item.at("as_int").get<std::int64_t>());
      });
    }
    throw bad_input("its graph has an argument of the kind '{}', which is not supported", kind);
  }

  // A result without a name gives an empty string.
  static std::vector<std::string> names_in(const Json& results) {
    std::vector<std::string> names;
    for (const Json& result : results) {
      const auto [kind, value] = only_member(result);
      if (kind == "as_tensors") {
        for (const Json& item : value) names.push_back(item.at("name"));
      } else {
        names.push_back(value.is_object() ? value.value(kind == "as_tensor" ? "name" : "as_name", "") : "");
      }
    }
    return names;
  }

  void add_node(const Json& json, const std::string& target) {
    Node node = region_;
    node.module = module_of(json);
    node.op = operator_name(target, node.module);
    const Operator op = operator_of(node);
    for (const Json& input : json.at("inputs")) {
      const std::string name = input.at("name");
      const auto position = op.schema != nullptr ? op.position_of(name) : node.arguments.size();
      if (!position)
        throw bad_input("'{}' gives {} the argument '{}', which this LibTorch does not know", node.module,
                        node.op, name);
      node.arguments.resize(std::max(node.arguments.size(), *position + 1), Deferred::kSchemaDefault);
      node.arguments[*position] = argument(input.at("arg"));
      if (argument_as<Deferred>(node, *position) == Deferred::kWeightType && follows_autocast(json))
        node.arguments[*position] = Deferred::kAutocastType;
    }
    if (op.schema == nullptr || !op.schema->returns().empty()) {
      for (const std::string& name : names_in(json.at("outputs"))) node.outputs.push_back(define(name));
    }
    program_.graph.nodes.push_back(std::move(node));
  }

  // A region's arguments are its settings, its graph, and then that graph's inputs.
  void add_region(const Json& json, const std::string& kind) {
    const Json& inputs = json.at("inputs");
    Node region = region_;
    std::size_t at = 0;
    if (kind == "wrap_with_set_grad_enabled") {
      region.without_gradient = !inputs.at(0).at("arg").at("as_bool").get<bool>();
      at = 1;
    } else if (kind == "wrap_with_autocast") {
      if (inputs.at(2).at("arg").at("as_bool"))
        throw bad_input("'{}' turns autocast on; export without that, and pass --mixed_precision_dtype",
                        module_of(json));
      region.without_autocast = true;
      at = 4;
    } else {
      throw bad_input(
          "'{}' uses the control flow operator {}, which is not supported; write it with torch.where or a "
          "Python loop",
          module_of(json), kind);
    }
    const Json& body = inputs.at(at).at("arg").at("as_graph").at("graph");
    Scope inner(program_, body, weight_type_, region);
    for (const std::string& name : names_in(body.at("inputs")))
      inner.names_[name] = std::get<Value>(argument(inputs.at(++at).at("arg")));
    inner.add_nodes();
    const auto results = names_in(body.at("outputs"));
    for (std::size_t i = 0; const std::string& name : names_in(json.at("outputs"))) {
      if (!name.empty()) names_[name] = inner.find(results.at(i));
      ++i;
    }
  }

  Program& program_;
  const Json& graph_;
  Element weight_type_;
  Node region_;  // The scope's nodes inherit this node's flags.
  std::map<std::string, Value> names_;
};

void add_input(Program& program, Scope& scope, const std::string& kind, const Json& spec) {
  if (kind == "constant_input") return;  // The graph already has the constant's value.
  if (kind == "user_input") {
    if (spec.at("arg").contains("as_none")) return;
    if (!spec.at("arg").contains("as_tensor"))
      throw bad_input("one of its inputs is not a tensor; make it a constant of the model");
    program.input_names.push_back(spec.at("arg").at("as_tensor").at("name"));
    program.graph.inputs.push_back(scope.define(program.input_names.back()));
    return;
  }
  if (kind != "parameter" && kind != "buffer" && kind != "tensor_constant")
    throw bad_input("it holds a {}, which would have to be unpickled; keep only tensors in the model", kind);
  const std::string name = spec.at(kind + "_name");
  program.graph.tensors[name] = scope.define(spec.at("arg").at("name"));
  (kind == "parameter"               ? program.parameters
   : spec.value("persistent", false) ? program.buffers
                                     : program.constants)
      .push_back(name);
}

}  // namespace

std::optional<Element> element_of(const Json& code) {
  if (code < 1 || code > kScalarTypes.size()) return std::nullopt;
  return element_of(decode(kScalarTypes, code, "type"));
}

Shape shape_of(const Json& sizes) {
  Shape shape;
  for (const Json& size : sizes) shape.push_back(size.value("as_int", std::int64_t{-1}));
  return shape;
}

Element first_parameter_type(const Json& model) {
  const Json& module = model.at("graph_module");
  for (const Json& input : module.at("signature").at("input_specs")) {
    if (!input.contains("parameter")) continue;
    const std::string name = input.at("parameter").at("arg").at("name");
    const auto type = element_of(module.at("graph").at("tensor_values").at(name).at("dtype"));
    if (type && is_floating(*type)) return *type;
  }
  return Element::kFloat32;
}

Program parse_program(const Json& model, Element weight_type) {
  if (const Json& version = model.at("schema_version"); version.at("major") != kSchemaMajor) {
    throw bad_input(
        "its schema version is {}.{}, and this trainer reads {}.x; export with PyTorch " TORCH_VERSION,
        version.at("major").dump(), version.at("minor").dump(), kSchemaMajor);
  }
  const Json& module = model.at("graph_module");
  Program program;
  Scope scope(program, module.at("graph"), weight_type);
  for (const Json& input : module.at("signature").at("input_specs")) {
    const auto [kind, spec] = only_member(input);
    add_input(program, scope, kind, spec);
  }
  scope.add_nodes();
  for (const Json& output : module.at("signature").at("output_specs")) {
    const auto [kind, spec] = only_member(output);
    if (kind != "user_output")
      throw bad_input(
          "it was saved after run_decompositions(), and can't be trained; call lockstep.export on the model");
    if (spec.at("arg").contains("as_tensor"))
      program.graph.outputs.push_back(std::get<Value>(scope.argument(spec.at("arg"))));
  }
  if (program.graph.inputs.empty() || program.graph.outputs.empty())
    throw bad_input("it takes no tensor, or returns none");
  return program;
}

}  // namespace lockstep
