#include "worker/checkpoint/state_file.h"

#include <fmt/ranges.h>

#include <ranges>

#include "base/error.h"
#include "worker/checkpoint/tensor_files.h"

namespace lockstep {
namespace {

constexpr std::string_view kKeyPrefix = "state.";

}  // namespace

std::string state_file_of(const Statefuls& objects) {
  NamedTensors tensors;
  Metadata texts;
  for (const auto& [object, stateful] : objects) {
    const StateDict state = stateful->state_dict();
    texts[std::string(kKeyPrefix) + object] = state.json;
    for (const auto& [name, tensor] : state.tensors)
      tensors.push_back({fmt::format("{}/{}", object, name), tensor});
  }
  std::string bytes;
  if (!objects.empty()) write_tensors(tensors, [&](std::string_view piece) { bytes += piece; }, texts);
  return bytes;
}

void load_state_file(std::string_view bytes, const Statefuls& objects) {
  std::map<std::string, StateDict> stored;
  for (const auto& [key, text] : bytes.empty() ? Metadata() : read_metadata(bytes)) {
    if (key.starts_with(kKeyPrefix)) stored[key.substr(kKeyPrefix.size())].json = text;
  }
  if (!std::ranges::equal(stored | std::views::keys, objects | std::views::keys))
    throw bad_input("the checkpoint has the state of [{}], but the task keeps that of [{}]",
                    fmt::join(stored | std::views::keys, ", "), fmt::join(objects | std::views::keys, ", "));
  for (auto& [object, state] : stored) {
    for (const auto& [name, array] : read_safetensors({bytes})) {
      if (name.starts_with(object + "/"))
        state.tensors.push_back({name.substr(object.size() + 1), to_tensor(array)});
    }
    objects.at(object)->load_state_dict(state);
  }
}

}  // namespace lockstep
