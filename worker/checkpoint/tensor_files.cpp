#include "worker/checkpoint/tensor_files.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/names.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {
namespace {

constexpr std::size_t kNamesListed = 6;

struct Dtype {
  std::string_view name;
  at::ScalarType type;
};
constexpr std::array<Dtype, 10> kDtypes{{{"F64", at::kDouble},
                                         {"F32", at::kFloat},
                                         {"F16", at::kHalf},
                                         {"BF16", at::kBFloat16},
                                         {"I64", at::kLong},
                                         {"I32", at::kInt},
                                         {"I16", at::kShort},
                                         {"I8", at::kChar},
                                         {"U8", at::kByte},
                                         {"BOOL", at::kBool}}};

// A copy, since nothing aligns a record within its file.
at::Tensor to_tensor(const TensorRecord& record) {
  at::Tensor tensor = at::empty(record.shape, find_named(kDtypes, "dtype", record.dtype).type);
  if (!record.bytes.empty()) std::memcpy(tensor.data_ptr(), record.bytes.data(), record.bytes.size());
  return tensor;
}

std::string listed(std::string_view label, std::vector<std::string> names) {
  if (names.empty()) return "";
  const std::string more =
      names.size() > kNamesListed ? fmt::format(" and {} more", names.size() - kNamesListed) : "";
  names.resize(std::min(names.size(), kNamesListed));
  return fmt::format("; {}: {}{}", label, fmt::join(names, ", "), more);
}

}  // namespace

void write_tensors(NamedTensors tensors, const ByteSink& sink) {
  // Wider types first, so that a reader that maps the file finds each tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const NamedTensor& named) { return named.tensor.element_size(); });
  std::vector<TensorRecord> records;
  for (const auto& [name, tensor] : tensors) {
    const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type(), &Dtype::type);
    if (dtype == kDtypes.end()) throw failure("{} has a type that safetensors can't hold", name);
    records.push_back({name, std::string(dtype->name), tensor.sizes().vec()});
  }
  sink(safetensors_header(records));
  for (const NamedTensor& named : tensors) sink(bytes_of(named.tensor.contiguous()));
}

void load_tensors(std::string_view file, std::string_view source, const NamedTensors& targets, Match match) {
  std::map<std::string, TensorRecord> stored;
  try {
    for (const TensorRecord& record : read_safetensors(file)) stored[record.name] = record;
  } catch (const Error& error) {
    throw bad_input("cannot load {}: {}", source, error.what());
  }

  std::vector<std::string> missing;
  std::vector<std::string> reshaped;
  for (const auto& [name, tensor] : targets) {
    const auto found = stored.extract(name);
    if (found.empty()) {
      missing.push_back(name);
    } else if (tensor.sizes() != at::IntArrayRef(found.mapped().shape)) {
      reshaped.push_back(fmt::format("{} is {}, not {}", name, found.mapped().shape, tensor.sizes().vec()));
    } else {
      tensor.detach().copy_(to_tensor(found.mapped()));
    }
  }
  std::vector<std::string> extra;
  extra.reserve(stored.size());
  for (const auto& entry : stored) extra.push_back(entry.first);

  std::string problems = listed("wrong shape", reshaped);
  if (match == Match::kExactly) problems += listed("missing", missing) + listed("unexpected", extra);
  if (!problems.empty()) throw bad_input("{} does not fit the model{}", source, problems);
}

}  // namespace lockstep
