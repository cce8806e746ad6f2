#include "loader/text/token_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>

#include "base/text.h"
#include "loader/formats/npy.h"

namespace lockstep {
namespace {

constexpr std::size_t kExaminedBytes = std::size_t{1} << 20;
constexpr std::size_t kLeastEvidenceBytes = 32;

// Shards of llm.c and the nanoGPT speed runs start with 256 int32, of which the third is the token count.
constexpr std::size_t kShardHeaderBytes = 1024;
constexpr std::uint32_t kShardOf16Bits = 20240520;
constexpr std::uint32_t kShardOf32Bits = 20240801;

template <typename T>
T word_at(std::string_view bytes, std::size_t index) {
  T word = 0;
  if ((index + 1) * sizeof word <= bytes.size())
    std::memcpy(&word, bytes.data() + (index * sizeof word), sizeof word);
  return word;
}

// Returns the length of a header that states how many ids follow it, if the file seems to have one.
std::optional<std::size_t> likely_header(std::string_view bytes) {
  for (std::size_t word = 0; word < 16; ++word) {
    for (const std::size_t width : {2, 4}) {
      const std::size_t body = width * word_at<std::uint32_t>(bytes, word);
      const std::size_t header = bytes.size() - body;
      if (body > header && header > 4 * word && header <= 4096 &&
          (std::has_single_bit(header) || header == 12))
        return header;
    }
  }
  return std::nullopt;
}

// Returns the type that the file more likely holds, if its 16-bit words don't look like ids.
std::optional<std::string> likely_type(std::string_view bytes) {
  if (bytes.size() < kLeastEvidenceBytes) return std::nullopt;
  const std::string_view start = bytes.substr(0, kExaminedBytes);
  std::array<std::uint16_t, 4> largest{};  // indexed by a word's position within 8 bytes
  for (std::size_t i = 0; i < start.size() / 2; ++i)
    largest.at(i % 4) = std::max(largest.at(i % 4), word_at<std::uint16_t>(start, i));
  const int low = std::max(largest[0], largest[2]);
  const int high = std::max(largest[1], largest[3]);
  if (bytes.size() % 4 == 0 && high <= low / 1024 && low > 0)
    return largest[2] == 0 && bytes.size() % 8 == 0 ? "int64" : "uint32";
  const auto is_text = [](unsigned char c) { return c >= ' ' || c == '\n' || c == '\r' || c == '\t'; };
  // Ids that need two bytes fill the whole range of their low byte.
  int largest_low = 0;
  std::size_t wide = 0;
  for (std::size_t i = 0; i < start.size() / 2; ++i) {
    largest_low = std::max(largest_low, word_at<std::uint16_t>(start, i) % 256);
    wide += word_at<std::uint16_t>(start, i) / 256 > 0 ? 1 : 0;
  }
  const bool small_bytes = largest_low < 192 && 4 * wide > start.size();
  return small_bytes || std::ranges::all_of(start, is_text) ? std::optional("uint8") : std::nullopt;
}

Array flattened(Array array) {
  if (is_floating(array.type) || array.shape.empty() || array.shape.size() > 2)
    throw bad_input("expected integers in one or two dimensions");
  const std::int64_t count = count_elements(array.shape);
  if (array.strides != row_major_strides(array.shape) && count > 0) {
    std::vector<std::int64_t> ids(count);
    for (std::int64_t row = 0; row < array.shape[0]; ++row)
      array.read_row(row, &ids[row * (count / array.shape[0])]);
    return array_of(Element::kInt64, std::move(ids));
  }
  array.shape = {count};
  array.strides = {1};
  return array;
}

}  // namespace

Array parse_raw_tokens(const SharedBytes& bytes, const ReadOptions& read_options, const std::string& source) {
  read_options.mark_used("token_dtype token_header");
  const std::map<std::string, Element> types{{"", Element::kUint16},       {"uint8", Element::kUint8},
                                             {"uint16", Element::kUint16}, {"uint32", Element::kUint32},
                                             {"int32", Element::kInt32},   {"int64", Element::kInt64}};
  Element type = types.at(read_options.token_dtype);
  std::size_t header = std::max<std::int64_t>(read_options.token_header, 0);
  const auto magic = word_at<std::uint32_t>(bytes.view, 0);
  if (read_options.token_header < 0 && (magic == kShardOf16Bits || magic == kShardOf32Bits)) {
    const Element stated = magic == kShardOf16Bits ? Element::kUint16 : Element::kUint32;
    if (!read_options.token_dtype.empty() && size_of(stated) != size_of(type))
      throw bad_input("{}: its header says that ids have {} bits, but --token_dtype is {}", source,
                      8 * size_of(stated), read_options.token_dtype);
    type = stated;
    header = kShardHeaderBytes;
    if (header + (word_at<std::uint32_t>(bytes.view, 2) * size_of(type)) != bytes.view.size())
      throw bad_input("{}: its header promises {} ids, which is not its length", source,
                      word_at<std::uint32_t>(bytes.view, 2));
  } else {
    if (const auto likely = likely_header(bytes.view); likely && read_options.token_header < 0)
      read_options.ambiguous(bad_input(
          "{} seems to begin with a header of {} bytes; pass --token_header {}, or 0 if it has none", source,
          *likely, *likely));
    if (header > bytes.view.size()) throw bad_input("{} is shorter than --token_header", source);
    if (const auto likely = likely_type(bytes.view.substr(header));
        likely && read_options.token_dtype.empty())
      read_options.ambiguous(bad_input(
          "{} does not look like 16-bit ids; pass --token_dtype {}, or uint16 if they are", source, *likely));
  }
  const std::string_view body = bytes.view.substr(header);
  if (std::ssize(body) % size_of(type) != 0)
    throw bad_input("{}: its length is odd for ids of {} bits; see --token_dtype and --token_header", source,
                    8 * size_of(type));
  return {type, {std::ssize(body) / size_of(type)}, {1}, body, bytes.owner};
}

Array read_token_file(const fs::path& file, const ReadOptions& read_options) {
  const SharedBytes bytes = InputFile(file).map();
  if (bytes.view.starts_with("PK\x03\x04"))
    throw bad_input("{} is an archive, such as torch.save writes; save the ids with numpy.save or tofile",
                    file.string());
  if (!bytes.view.starts_with("\x93NUMPY") && to_lower(file.extension().string()) != ".npy")
    return parse_raw_tokens(bytes, read_options, file.string());
  try {
    return flattened(read_npy(bytes));
  } catch (const Error& error) {
    throw bad_input("cannot read {}: {}", file.string(), error.what());
  }
}

}  // namespace lockstep
