#include "worker/checkpoint/safetensors.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/names.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are written as they lie in memory");

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int kMaxHeaderDepth = 3;

struct Dtype {
  std::string_view name;
  std::uint64_t bytes;
};
constexpr std::array<Dtype, 10> kDtypes{{{"F64", 8},
                                         {"F32", 4},
                                         {"F16", 2},
                                         {"BF16", 2},
                                         {"I64", 8},
                                         {"I32", 4},
                                         {"I16", 2},
                                         {"I8", 1},
                                         {"U8", 1},
                                         {"BOOL", 1}}};

std::uint64_t bytes_needed(const TensorRecord& record) {
  std::uint64_t bytes = find_named(kDtypes, "dtype", record.dtype).bytes;
  for (const std::int64_t extent : record.shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes))
      throw bad_input("{} has an impossible shape", record.name);
  }
  return bytes;
}

std::vector<TensorRecord> read_header(std::string_view header, std::string_view data) {
  const auto json = nlohmann::json::parse(header, [](int depth, auto /*event*/, auto& /*value*/) {
    if (depth > kMaxHeaderDepth) throw bad_input("its header is nested too deeply");
    return true;
  });
  std::vector<TensorRecord> records;
  for (const auto& [name, entry] : json.items()) {
    if (name == "__metadata__") continue;
    TensorRecord& record = records.emplace_back(name, entry.at("dtype").get<std::string>(),
                                                entry.at("shape").get<std::vector<std::int64_t>>());
    const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
    if (end > data.size()) throw bad_input("it is truncated");
    if (begin > end || end - begin != bytes_needed(record))
      throw bad_input("the size of {} does not fit its shape", name);
    record.bytes = data.substr(begin, end - begin);
  }
  return records;
}

}  // namespace

std::vector<TensorRecord> read_safetensors(std::string_view file) {
  if (file.starts_with("PK\x03\x04")) {
    throw bad_input(
        "it is a torch.save archive, which is never unpickled; save it with safetensors.torch.save_file");
  }
  std::uint64_t length = 0;
  if (file.size() <= sizeof length || file[sizeof length] != '{')
    throw bad_input("it is not a safetensors file");
  std::memcpy(&length, file.data(), sizeof length);
  file.remove_prefix(sizeof length);
  if (length > kMaxHeaderBytes) throw bad_input("its header is over the limit of {} bytes", kMaxHeaderBytes);
  if (length > file.size()) throw bad_input("it is truncated");

  const std::string_view data = file.substr(length);
  std::vector<TensorRecord> records;
  try {
    records = read_header(file.substr(0, length), data);
  } catch (const nlohmann::json::exception& error) {
    throw bad_input("its header is damaged: {}", error.what());
  }
  std::ranges::sort(records, {}, [](const TensorRecord& record) {
    return std::pair(record.bytes.begin(), record.bytes.end());
  });
  const char* covered = data.begin();
  for (const TensorRecord& record : records) {
    if (record.bytes.begin() != covered)
      throw bad_input("its tensors overlap or leave a gap at {}", record.name);
    covered = record.bytes.end();
  }
  if (covered != data.end()) throw bad_input("it has bytes after its last tensor");
  return records;
}

std::string safetensors_header(const std::vector<TensorRecord>& records) {
  nlohmann::json json{{"__metadata__", {{"format", "pt"}}}};
  std::uint64_t end = 0;
  for (const TensorRecord& record : records) {
    const std::uint64_t begin = std::exchange(end, end + bytes_needed(record));
    json[record.name] = {{"dtype", record.dtype}, {"shape", record.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = json.dump();
  text.append(-text.size() % 8, ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace lockstep
