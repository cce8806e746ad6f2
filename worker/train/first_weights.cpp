#include "worker/train/first_weights.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/json.h"
#include "base/names.h"
#include "worker/checkpoint/frozen_file.h"

namespace lockstep {
namespace {

constexpr std::size_t kMaxIndexBytes = std::size_t{64} << 20;

// Each pair has the current ending of a name, and then the older one.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kOlderEndings{{
    {"LayerNorm.weight", "LayerNorm.gamma"},
    {"LayerNorm.bias", "LayerNorm.beta"},
    {".parametrizations.weight.original0", ".weight_g"},
    {".parametrizations.weight.original1", ".weight_v"},
}};

std::map<std::string, std::string> shards_by_tensor(const fs::path& index) {
  const nlohmann::json json = parse_json(read_file(index, kMaxIndexBytes), index.string());
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() || !std::ranges::all_of(*map, &nlohmann::json::is_string))
    throw bad_input("{} has no weight_map from tensors to files", index.string());
  return *map;
}

// Returns the ways in which a file may spell `name`: with or without the base prefix, and with older endings.
std::vector<std::string> spellings(const std::string& name, const std::string& base_prefix) {
  std::vector<std::string> all{name};
  if (const std::string prefix = base_prefix + "."; !base_prefix.empty())
    all.push_back(name.starts_with(prefix) ? name.substr(prefix.size()) : prefix + name);
  for (const std::string& spelling : std::vector(all)) {
    for (const auto& [now, older] : kOlderEndings) {
      if (spelling.ends_with(now))
        all.push_back(spelling.substr(0, spelling.size() - now.size()).append(older));
    }
  }
  return all;
}

// Returns nothing unless the pieces are of one type, and fill `shape`.
std::optional<Array> concatenated(const std::vector<Array>& pieces, const Shape& shape) {
  if (pieces.size() == 1) return pieces[0];
  const auto bytes = std::make_shared<std::string>();
  for (const Array& piece : pieces) {
    if (piece.type != pieces[0].type) return std::nullopt;
    *bytes += piece.bytes;
  }
  if (pieces.empty() || std::ssize(*bytes) != count_elements(shape) * size_of(pieces[0].type))
    return std::nullopt;
  return Array{pieces[0].type, shape, row_major_strides(shape), *bytes, bytes};
}

}  // namespace

Arrays read_weights(const fs::path& path) {
  if (path.extension() != ".json") return WholeWeights::of(path).arrays;
  std::map<std::string, Arrays> shards;
  Arrays all;
  for (const auto& [name, file] : shards_by_tensor(path)) {
    const fs::path shard = path.parent_path() / file;
    if (fs::path(file).has_parent_path() || !fs::is_regular_file(shard))
      throw bad_input("{} names the shard {}, which is missing from its folder", path.string(), file);
    if (!shards.contains(file)) shards[file] = arrays_in(InputFile(shard).map(), shard.string());
    const auto array = shards[file].find(name);
    if (array == shards[file].end())
      throw bad_input("{} says that '{}' is in {}, which does not have it", path.string(), name, file);
    all.insert(*array);
  }
  return all;
}

Arrays renamed_for(const NamedTensors& wanted, const CheckpointNames& names, Arrays stored) {
  Arrays renamed;
  for (const NamedTensor& target : wanted) renamed.insert(stored.extract(target.name));
  const auto take = [&](const NamedTensor& target, const std::vector<std::string>& piece_names) {
    std::vector<std::string> found;
    std::vector<Array> pieces;
    for (const std::string& name : piece_names) {
      const std::vector<std::string> all = spellings(name, names.base_prefix);
      const auto spelling =
          std::ranges::find_if(all, [&](const std::string& one) { return stored.contains(one); });
      if (spelling == all.end()) return;
      pieces.push_back(stored.at(found.emplace_back(*spelling)));
    }
    const std::optional<Array> whole = concatenated(pieces, target.tensor.sizes().vec());
    if (!whole || !renamed.emplace(target.name, *whole).second) return;
    for (const std::string& name : found) stored.erase(name);
  };
  for (const NamedTensor& target : wanted) {
    take(target, {target.name});
    if (const auto pieces = names.saved_as.find(target.name); pieces != names.saved_as.end())
      take(target, pieces->second);
  }
  std::erase_if(stored, [&](const auto& entry) {
    return std::ranges::any_of(names.ignored,
                               [&](const std::string& pattern) { return matches(entry.first, pattern); });
  });
  renamed.merge(stored);
  return renamed;
}

}  // namespace lockstep
