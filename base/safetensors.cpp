#include "base/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/json.h"

namespace lockstep {
namespace {

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // This is the format's own limit.
constexpr int kMaxHeaderDepth = 3;

std::uint64_t bytes_needed(const Array& array) { return count_elements(array.shape) * size_of(array.type); }

std::vector<NamedArray> read_header(std::string_view header, const SharedBytes& data) {
  const auto json = parse_json(header, "its header", kMaxHeaderDepth);
  std::vector<NamedArray> arrays;
  for (const auto& [name, entry] : json.items()) {
    if (name == "__metadata__") continue;
    const auto shape = entry.at("shape").get<Shape>();
    const auto type = entry.at("dtype").get<std::string>();
    Array array{element_named(type == "U64" ? "I64" : type), shape, row_major_strides(shape), {}, data.owner};
    const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
    if (end > data.view.size()) throw bad_input("it is truncated");
    if (begin > end || end - begin != bytes_needed(array))
      throw bad_input("the size of {} does not fit its shape", name);
    array.bytes = data.view.substr(begin, end - begin);
    arrays.push_back({name, std::move(array)});
  }
  return arrays;
}

}  // namespace

std::vector<NamedArray> read_safetensors(const SharedBytes& file) {
  std::string_view rest = file.view;
  std::uint64_t length = 0;
  if (rest.size() <= sizeof length || rest[sizeof length] != '{') {
    if (!rest.starts_with("PK\x03\x04") && !rest.starts_with('\x80'))
      throw bad_input("it is not a safetensors file");
    throw bad_input(
        "it is a torch.save archive, which is never unpickled; save it with safetensors.torch.save_file");
  }
  std::memcpy(&length, rest.data(), sizeof length);
  rest.remove_prefix(sizeof length);
  if (length > kMaxHeaderBytes) throw bad_input("its header is over the limit of {} bytes", kMaxHeaderBytes);
  if (length > rest.size()) throw bad_input("it is truncated");

  const std::string_view data = rest.substr(length);
  std::vector<NamedArray> arrays;
  try {
    arrays = read_header(rest.substr(0, length), {data, file.owner});
  } catch (const nlohmann::json::exception& error) {
    throw bad_input("its header is damaged: {}", error.what());
  }
  std::ranges::sort(arrays, {}, [](const NamedArray& named) {
    return std::pair(named.array.bytes.begin(), named.array.bytes.end());
  });
  const char* covered = data.begin();
  for (const auto& [name, array] : arrays) {
    if (array.bytes.begin() != covered) throw bad_input("its tensors overlap or leave a gap at {}", name);
    covered = array.bytes.end();
  }
  if (covered != data.end()) throw bad_input("it has bytes after its last tensor");
  return arrays;
}

Metadata read_metadata(std::string_view file) {
  std::uint64_t length = 0;
  if (file.size() <= sizeof length) return {};
  std::memcpy(&length, file.data(), sizeof length);
  auto header = parse_json_or_null(file.substr(sizeof length, std::min(length, kMaxHeaderBytes)));
  Metadata metadata;
  if (!header.is_object() || !header["__metadata__"].is_object()) return {};
  for (const auto& [key, value] : header["__metadata__"].items()) {
    if (value.is_string()) metadata[key] = value.get<std::string>();
  }
  return metadata;
}

std::string safetensors_header(const std::vector<NamedArray>& arrays, Metadata metadata, std::size_t size) {
  metadata["format"] = "pt";
  nlohmann::json json{{"__metadata__", metadata}};
  std::uint64_t end = 0;
  for (const auto& [name, array] : arrays) {
    const std::uint64_t begin = std::exchange(end, end + bytes_needed(array));
    json[name] = {{"dtype", name_of(array.type)}, {"shape", array.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = json.dump();
  text.append(-text.size() % 8, ' ');
  if (size > 0 && text.size() + sizeof end > size)
    throw failure("a safetensors header needs more than {} bytes", size);
  if (size > 0) text.resize(size - sizeof end, ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace lockstep
