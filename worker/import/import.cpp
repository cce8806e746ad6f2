#include "worker/import/import.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/json.h"
#include "worker/graph/aliases.h"
#include "worker/import/adapt.h"

namespace lockstep {
namespace {

constexpr int kMaxGraphDepth = 64;
// Weights hardly compress and graphs are small, so a sound archive expands little.
constexpr std::size_t kMaxExpansion = 4;
constexpr std::size_t kFreeExpansionBytes = std::size_t{256} << 20;
constexpr int kExtrasFormat = 1;
constexpr std::string_view kExtras = "lockstep/extras.json";
constexpr std::string_view kEvaluation = "lockstep/evaluation/";
constexpr std::string_view kCpuAttention = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr std::string_view kRemedy =
    "call lockstep.export(model, example_args, 'model.pt2') on the nn.Module";

struct Stored {
  Array array;
  std::string place;  // Tied tensors have the same place.
  bool trained;
};
using StoredTensors = std::map<std::string, Stored>;

void refuse_other_kinds(const ZipEntries& entries) {
  const auto any_under = [&](std::string_view folder) {
    const auto first = entries.lower_bound(folder);
    return first != entries.end() && first->first.starts_with(folder);
  };
  if (any_under("data/aotinductor/"))
    throw bad_input("it is an AOTInductor package, compiled for inference; {}", kRemedy);
  if (any_under("code/")) throw bad_input("it is TorchScript; {}", kRemedy);
  if (entries.contains("data.pkl"))
    throw bad_input("it is a torch.save pickle, which is never opened; {}", kRemedy);
  if (!entries.contains("data/weights/model_weights_config.json"))
    throw bad_input("it is not a torch.export archive of PyTorch 2.9 or later; {}", kRemedy);
  if (const auto order = entries.find("byteorder"); order != entries.end() && order->second.view != "little")
    throw bad_input("it was saved on a big-endian machine");
}

ZipEntries entries_of(const SharedBytes& file) {
  if (file.view.starts_with('\x80')) throw bad_input("it is a pickle, which is never opened; {}", kRemedy);
  if (file.view.size() > 8 && file.view[8] == '{')
    throw bad_input("it holds weights alone, for --init_checkpoint; for a model, {}", kRemedy);
  if (!file.view.starts_with("PK")) throw bad_input("it is not a torch.export archive; {}", kRemedy);
  return read_zip(file, (kMaxExpansion * file.view.size()) + kFreeExpansionBytes);
}

class Archive {
 public:
  explicit Archive(ZipEntries entries) : entries_(std::move(entries)) { refuse_other_kinds(entries_); }

  bool has(std::string_view name) const { return entries_.contains(name); }

  Json json(std::string_view name) const { return parse_json(entry(name).view, name, kMaxGraphDepth); }

  // `kind` is "weights" or "constants".
  StoredTensors tensors(std::string_view prefix, std::string_view kind) const {
    const std::string folder = fmt::format("{}data/{}/", prefix, kind);
    const Json config = json(fmt::format("{}model_{}_config.json", folder, kind)).at("config");
    StoredTensors tensors;
    for (const auto& [name, record] : config.items()) {
      try {
        tensors[name] = tensor(folder, record);
      } catch (const Error& error) {
        throw bad_input("'{}': {}", name, error.what());
      }
    }
    return tensors;
  }

 private:
  const SharedBytes& entry(std::string_view name) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) throw bad_input("{} is missing from it", name);
    return found->second;
  }

  Stored tensor(const std::string& folder, const Json& record) const {
    if (record.at("use_pickle"))
      throw bad_input("it is pickled, as quantised and sharded tensors are; use a plain tensor");
    const Json& meta = record.at("tensor_meta");
    const auto type = element_of(meta.at("dtype"));
    if (!type) throw bad_input("complex and 8-bit floating tensors are not supported");
    const std::string path = folder + record.at("path_name").get<std::string>();
    const SharedBytes& bytes = entry(path);
    const auto offset = meta.at("storage_offset").at("as_int").get<std::uint64_t>();
    if (offset > bytes.view.size() / size_of(*type)) throw bad_input("it is truncated");
    const Array array{*type, shape_of(meta.at("sizes")), shape_of(meta.at("strides")),
                      bytes.view.substr(offset * size_of(*type)), bytes.owner};
    array.check_bounds();
    return {array,
            fmt::format("{} {} {} {}", path, offset, meta.at("sizes").dump(), meta.at("strides").dump()),
            meta.at("requires_grad")};
  }

  ZipEntries entries_;
};

// A TensorTable merges the tensors of a model's programs, and renames them in the graphs.
class TensorTable {
 public:
  TensorTable(Model& model, Element weight_type, std::string wrapper)
      : specs_(model.tensors), weight_type_(weight_type), wrapper_(std::move(wrapper)) {}

  void add(Program& program, const StoredTensors& weights, const StoredTensors& constants) {
    const Aliases aliases(program.graph);
    std::map<std::string, Value> renamed;
    for (const auto* names : {&program.parameters, &program.buffers, &program.constants}) {
      for (const std::string& name : *names) {
        const StoredTensors& table = names == &program.constants ? constants : weights;
        const auto stored = table.find(name);
        if (stored == table.end()) throw bad_input("it has no values for '{}'", name);
        const Value value = program.graph.tensors.at(name);
        TensorSpec& spec =
            spec_for(name, stored->second, names == &program.parameters, names != &program.constants);
        if (aliases.is_written(value)) mark_written(spec);
        // A second name of a tied tensor becomes an alias of the first.
        if (const auto [first, fresh] = renamed.try_emplace(spec.name, value); !fresh)
          program.graph.nodes.insert(program.graph.nodes.begin(), {"aten::alias", {first->second}, {value}});
      }
    }
    program.graph.tensors = std::move(renamed);
    drop_unread_aliases(program.graph);
    for (Node& node : program.graph.nodes)
      node.module = node.module + "." == wrapper_ ? "" : unwrapped(node.module);
  }

 private:
  std::string unwrapped(const std::string& name) const {
    return name.starts_with(wrapper_) ? name.substr(wrapper_.size()) : name;
  }

  TensorSpec& spec_for(const std::string& full_name, const Stored& stored, bool parameter,
                       bool in_state_dict) {
    std::string name = unwrapped(full_name);
    // Each program numbers its literals separately, whereas a buffer is the same in both programs.
    const bool literal = !in_state_dict && name.find("lifted_tensor") != std::string::npos;
    if (literal) name = fmt::format("{}.{}", name, specs_.size());
    if (const auto known = by_name_.find(name); known != by_name_.end()) return specs_[known->second];
    const auto [tied, fresh] = by_place_.try_emplace(stored.place, specs_.size());
    by_name_[name] = tied->second;
    if (!fresh) {
      specs_[tied->second].aliases.push_back(name);
      return specs_[tied->second];
    }
    using Role = TensorSpec::Role;
    const bool follows_weights =
        stored.array.type == weight_type_ || (parameter && is_floating(stored.array.type));
    const Role role = !follows_weights              ? Role::kConstant
                      : parameter && stored.trained ? Role::kParameter
                                                    : Role::kFrozen;
    return specs_.emplace_back(name, stored.array.shape, role, Init(), stored.array,
                               std::vector<std::string>(), in_state_dict && full_name.starts_with(wrapper_));
  }

  static void mark_written(TensorSpec& spec) {
    using Role = TensorSpec::Role;
    if (spec.role == Role::kParameter)
      throw bad_input("its forward pass changes the parameter '{}', which would differ between ranks",
                      spec.name);
    if (spec.role == Role::kFrozen) spec.role = Role::kBuffer;
    if (spec.role != Role::kConstant || !spec.stored) return;
    if (!is_floating(spec.stored->type) && spec.stored->type != Element::kInt64)
      throw bad_input("its forward pass changes '{}', which must then be int64 or floating", spec.name);
    spec.role = is_floating(spec.stored->type) ? Role::kBuffer : Role::kCounter;
  }

  static void drop_unread_aliases(Graph& graph) {
    std::vector<bool> read(graph.value_count);
    for (const Value value : graph.outputs) read[value.index] = true;
    for (const Node& node : graph.nodes) {
      for (const Value value : node.inputs()) read[value.index] = true;
    }
    std::erase_if(graph.nodes, [&](const Node& node) {
      return node.op == "aten::alias" && !read[node.outputs.at(0).index];
    });
  }

  std::vector<TensorSpec>& specs_;
  Element weight_type_;
  std::string wrapper_;  // lockstep.export's wrapper module puts this prefix before the model's names.
  std::map<std::string, std::size_t> by_name_;
  std::map<std::string, std::size_t> by_place_;
};

// Returns the type that the model was traced in. Frozen weights may be stored in a lower precision.
Element weight_type_of(const StoredTensors& weights, const Archive& archive) {
  const auto trained = std::ranges::find_if(weights, [](const auto& entry) { return entry.second.trained; });
  return trained != weights.end() ? trained->second.array.type
                                  : first_parameter_type(archive.json("models/model.json"));
}

// The fingerprint omits file and class names, which change when the same model is exported elsewhere.
std::string fingerprint_of(const Model& model, const Graph& graph) {
  Checksum checksum;
  for (const TensorSpec& spec : model.tensors) {
    checksum.add(spec.name).add(bytes_of(std::span(spec.shape))).add(bytes_of(std::span(&spec.role, 1)));
    if (!spec.in_state_dict && spec.stored) checksum.add(spec.stored->bytes);
  }
  const auto add = [&]<typename T>(const T& value) {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, Value> || std::is_same_v<T, Complex>)
      checksum.add(bytes_of(std::span(&value, 1)));
    if constexpr (std::is_same_v<T, Shape> || std::is_same_v<T, std::string>)
      checksum.add(bytes_of(std::span(value)));
  };
  for (const Node& node : graph.nodes) {
    checksum.add(node.op);
    for (const Argument& argument : node.arguments) std::visit(add, argument);
    for (const Value input : node.inputs()) add(input);
  }
  return checksum.hex();
}

Signature signature_of(const Program& program) {
  const auto type_of = [&](Value value) {
    const auto found = program.graph.types.find(value.index);
    if (found == program.graph.types.end()) throw bad_input("it takes or returns a complex tensor");
    return found->second;
  };
  const auto io = [&](const std::string& name, Value value) {
    const TensorType type = type_of(value);
    if (type.shape.empty()) throw bad_input("its {} has no batch dimension", name);
    return IoSpec{name, type.type, {type.shape.begin() + 1, type.shape.end()}};
  };
  const Graph& graph = program.graph;
  Signature signature{.returns_loss = type_of(graph.outputs[0]).shape.empty()};
  for (std::size_t i = 0; i < graph.inputs.size(); ++i)
    signature.inputs.push_back(io(program.input_names[i], graph.inputs[i]));
  if (const std::size_t at = signature.returns_loss ? 1 : 0;
      at < graph.outputs.size() && !type_of(graph.outputs[at]).shape.empty())
    signature.prediction = io("output", graph.outputs[at]);
  return signature;
}

bool same_results(const Signature& a, const Signature& b) {
  if (a.returns_loss != b.returns_loss) return false;
  return a.prediction && b.prediction ? a.prediction->shape == b.prediction->shape
                                      : a.prediction.has_value() == b.prediction.has_value();
}

// Two views of one parameter would train as two parameters.
void refuse_partial_ties(const StoredTensors& weights) {
  std::map<const char*, const StoredTensors::value_type*> by_start;
  for (const auto& entry : weights) {
    const auto& [name, stored] = entry;
    if (!stored.trained || stored.array.bytes.empty()) continue;
    const auto* first = by_start.try_emplace(stored.array.bytes.data(), &entry).first->second;
    if (first->second.place != stored.place)
      throw bad_input(
          "'{}' and '{}' are different views of one tensor; keep one parameter, and take the view in forward",
          first->first, name);
  }
}

void add_extras(Signature& signature, const Json& extras) {
  const std::string loss = extras.value("loss", "mean");
  signature.loss_form = loss == "ratio" ? LossForm::kRatio : loss == "sum" ? LossForm::kSum : LossForm::kMean;
  signature.may_couple_samples = extras.value("may_couple_samples", false);
  signature.ignores_right_padding = extras.value("ignores_right_padding", false);
  signature.stored_type = extras.value("stored_type", "");
  const Json names = extras.value("checkpoint_names", Json::object());
  CheckpointNames& parsed = signature.checkpoint_names;
  parsed = {names.value("base_prefix", ""), names.value("saved_as", parsed.saved_as),
            names.value("ignored", parsed.ignored)};
  const Json adapters = extras.value("lora", Json::object());
  for (const auto& [module, adapter] : adapters.items())
    signature.adapters[module] = {adapter.at("scaling"), adapter.at("alpha")};
}

Model read_model(const Archive& archive) {
  const Json extras = archive.has(kExtras) ? archive.json(kExtras) : Json::object();
  if (extras.value("format", kExtrasFormat) != kExtrasFormat)
    throw bad_input("a newer lockstep.export wrote it; upgrade the trainer");
  const StoredTensors weights = archive.tensors("", "weights");
  const Element weight_type = weight_type_of(weights, archive);
  refuse_partial_ties(weights);

  Model model;
  TensorTable table(model, weight_type, extras.value("wrapper", ""));
  const auto load = [&](std::string_view prefix) {
    Program program = parse_program(archive.json(fmt::format("{}models/model.json", prefix)), weight_type);
    program.input_names = extras.value("inputs", program.input_names);
    if (program.input_names.size() != program.graph.inputs.size())
      throw bad_input("{} does not fit its graph", kExtras);
    const Signature signature = signature_of(program);
    if (!model.signature) model.signature = signature;
    if (!same_results(signature, *model.signature))
      throw bad_input("its first outputs differ between training and evaluation; return the same in both");
    free_batch_size(program);
    spell_out_sizes(program);
    table.add(program, weights, archive.tensors(prefix, "constants"));
    return std::move(program.graph);
  };
  model.training = load("");
  model.evaluation = archive.has(kExtras) ? load(kEvaluation) : evaluation_graph(model.training);
  refuse_writes_in_evaluation(model.evaluation);
  model.needs_default_strides =
      needs_default_strides(model.training) || needs_default_strides(model.evaluation);
  if (!model.needs_default_strides) {
    replace_views(model.training);
    replace_views(model.evaluation);
  }
  // A decomposed graph calls kCpuAttention directly, which misreads a tensor whose last stride is not 1.
  model.needs_default_strides |= std::ranges::count(model.training.nodes, kCpuAttention, &Node::op) > 0;
  if (model.signature) {
    model.signature->fingerprint = fingerprint_of(model, model.training);
    model.signature->evaluation_fingerprint = fingerprint_of(model, model.evaluation);
    add_extras(*model.signature, extras);
  }
  return model;
}

}  // namespace

Model import_entries(ZipEntries entries) {
  try {
    return read_model(Archive(std::move(entries)));
  } catch (const Error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    throw bad_input("its graph is damaged ({})", first_line(error));
  }
}

Model import_model(const fs::path& path) {
  const SharedBytes file = InputFile(path).map();
  try {
    return import_entries(entries_of(file));
  } catch (const Error& error) {
    throw bad_input("cannot train {}: {}", path.string(), error.what());
  }
}

}  // namespace lockstep
