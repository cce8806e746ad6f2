#include "worker/checkpoint/tensor_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::size_t kNamesListed = 6;

// DistributedDataParallel and torch.compile put these prefixes on the names of the module that they wrap.
std::string unwrapped(std::string name, const std::set<std::string>& wanted) {
  constexpr std::string_view kParallel = "module.";
  constexpr std::string_view kCompiled = "_orig_mod.";
  while (!wanted.contains(name)) {
    if (const std::size_t at = name.find(kCompiled); at != std::string::npos) {
      name.erase(at, kCompiled.size());
    } else if (name.starts_with(kParallel)) {
      name.erase(0, kParallel.size());
    } else {
      break;
    }
  }
  return name;
}

std::string listed(std::string_view label, const std::vector<std::string>& names) {
  return names.empty() ? "" : fmt::format("; {}: {}", label, some_of(names, kNamesListed));
}

}  // namespace

// Wider types come first, so that a reader that maps the file finds each tensor aligned.
std::string arrange_for_file(NamedTensors& tensors, const Metadata& metadata) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const NamedTensor& named) { return named.tensor.element_size(); });
  std::vector<NamedArray> arrays;
  for (const auto& [name, tensor] : tensors) {
    const auto type = element_of(tensor.scalar_type());
    if (!type) throw failure("{} has a type that safetensors can't hold", name);
    arrays.push_back({name, {*type, tensor.sizes().vec()}});
  }
  return safetensors_header(arrays, metadata);
}

void write_tensors(NamedTensors tensors, const ByteSink& sink, const Metadata& metadata) {
  sink(arrange_for_file(tensors, metadata));
  for (const NamedTensor& named : tensors) stream_bytes(named.tensor, sink);
}

void write_arrays(const Arrays& arrays, const ByteSink& sink, const Metadata& metadata) {
  NamedTensors tensors;
  for (const auto& [name, array] : arrays) tensors.push_back({name, read_only_tensor(array)});
  sink(arrange_for_file(tensors, metadata));
  for (const auto& [name, tensor] : tensors)
    stream_bytes(SharedBytes{arrays.at(name).bytes, arrays.at(name).owner}, sink);
}

Arrays arrays_in(const SharedBytes& file, std::string_view source) {
  Arrays arrays;
  try {
    for (auto& [name, array] : read_safetensors(file)) arrays[name] = std::move(array);
  } catch (const Error& error) {
    throw bad_input("cannot load {}: {}", source, error.what());
  }
  return arrays;
}

Arrays without_wrappers(const Arrays& arrays, std::string_view source, const NamedTensors& targets) {
  std::set<std::string> wanted;
  for (const NamedTensor& target : targets) wanted.insert(target.name);
  Arrays stored;
  for (const auto& [name, array] : arrays) {
    if (!stored.try_emplace(unwrapped(name, wanted), array).second)
      throw bad_input("{} has '{}' twice, with and without a wrapper's prefix", source,
                      unwrapped(name, wanted));
  }
  return stored;
}

Arrays load_tensors(const Arrays& arrays, std::string_view source, const NamedTensors& targets,
                    const Match& match) {
  Arrays stored = without_wrappers(arrays, source, targets);
  std::vector<std::string> names;
  names.reserve(stored.size() + targets.size());
  for (const auto& [name, array] : stored) names.push_back(name);
  std::ranges::transform(targets, std::back_inserter(names), &NamedTensor::name);
  const std::set<std::string> excluded = select_names(names, match.excluded, "--init_exclude", "tensor");

  const auto identity = [](const at::Tensor& tensor) -> const void* { return tensor.unsafeGetTensorImpl(); };
  std::map<const void*, std::string> first_names;
  std::set<const void*> found;
  Arrays deferred;
  std::vector<std::string> reshaped;
  for (const auto& [name, tensor] : targets) {
    const std::string& first_name = first_names.try_emplace(identity(tensor), name).first->second;
    const auto entry = stored.extract(name);
    // PyTorch also tolerates a missing num_batches_tracked, since old files lack it.
    if (!entry.empty() || excluded.contains(name) || name.ends_with("num_batches_tracked"))
      found.insert(identity(tensor));
    if (entry.empty() || excluded.contains(name)) continue;
    if (tensor.sizes() != at::IntArrayRef(entry.mapped().shape)) {
      reshaped.push_back(fmt::format("{} is {}, not {}", name, entry.mapped().shape, tensor.sizes().vec()));
    } else if (tensor.is_meta()) {
      deferred[first_name] = entry.mapped();
    } else {
      copy_array(entry.mapped(), tensor);
    }
  }
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  for (const auto& [name, tensor] : targets) {
    if (!found.contains(identity(tensor))) missing.push_back(name);
  }
  for (const auto& [name, array] : stored) {
    if (!excluded.contains(name)) extra.push_back(name);
  }

  std::string problems = listed("wrong shape", reshaped);
  if (match.exactly) problems += listed("missing", missing) + listed("unexpected", extra);
  if (!problems.empty()) throw bad_input("{} does not fit the model{}{}", source, problems, match.remedy);
  return deferred;
}

}  // namespace lockstep
