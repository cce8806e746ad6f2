#include "base/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cstdlib>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {
namespace {

// Bytes 0x80 to 0x9f. The others are their own code points.
constexpr std::u16string_view kWindows1252 = u"€\u0081‚ƒ„…†‡ˆ‰Š‹Œ\u008dŽ\u008f\u0090‘’“”•–—˜™š›œ\u009džŸ";

void append_utf8(std::string& text, char32_t code) {
  constexpr std::array<unsigned, 4> kLead{0x00, 0xc0, 0xe0, 0xf0};
  const int tail =
      static_cast<int>(code >= 0x80) + static_cast<int>(code >= 0x800) + static_cast<int>(code >= 0x10000);
  text += static_cast<char>(kLead.at(tail) | (code >> (6 * tail)));
  for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3f));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return big_endian ? (first << 8) | second : (second << 8) | first;
  };
  std::string text;
  for (std::size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if ((code & 0xfc00) == 0xd800 && at + 3 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10) + (unit(at) & 0x3ff);
    }
    append_utf8(text, code);
  }
  return text;
}

// Throws for UTF-8 that is damaged in places, as after a cut, since Windows-1252 would garble all the rest.
bool is_utf8(std::string_view text, std::string_view source) {
  std::int64_t sound = 0;  // characters outside ASCII
  std::int64_t damaged = 0;
  std::size_t first_damage = text.size();
  const auto ones_at = [&](std::size_t at) {
    return at < text.size() ? std::countl_one(static_cast<unsigned char>(text[at])) : 0;
  };
  for (std::size_t at = 0; at < text.size(); ++at) {
    const int length = ones_at(at);
    if (length == 0) continue;
    int found = 1;
    while (found < length && ones_at(at + found) == 1) ++found;
    if (length >= 2 && length <= 4 && found == length) {
      ++sound;
    } else if (damaged++ == 0) {
      first_damage = at;
    }
    at += found - 1;
  }
  if (damaged == 0 || sound < damaged) return damaged == 0;
  throw bad_input("{}:{}: this line is not UTF-8, though the rest is", source,
                  1 + std::ranges::count(text.substr(0, first_damage), '\n'));
}

std::string from_windows_1252(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    const char32_t code = static_cast<unsigned char>(byte);
    append_utf8(text, code >= 0x80 && code < 0xa0 ? char32_t{kWindows1252[code - 0x80]} : code);
  }
  return text;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

}  // namespace

std::string_view version() { return LOCKSTEP_VERSION; }

std::string to_lower(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find_first_of(separators), text.size());
    if (const auto piece = trim(text.substr(0, end)); !piece.empty()) pieces.emplace_back(piece);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return pieces;
}

std::string csv_cell(std::string_view text) {
  const bool formula = text.find_first_of("=+-@\t\r") == 0 && !parse_number<double>(text);
  const std::string cell = (formula ? "'" : "") + replace_all(text, "\"", "\"\"");
  return text.find_first_of(",\"\n\r") == std::string_view::npos ? cell : '"' + cell + '"';
}

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string read_text_file(const fs::path& path, std::size_t limit) {
  return decode_text(read_file(path, limit), path.string());
}

std::string decode_text(std::string bytes, std::string_view source) {
  std::string text = std::move(bytes);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    text = from_utf16(text, text[0] == '\xfe');
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  if (text.find('\0') != std::string::npos) throw bad_input("{} is not text; save it as UTF-8", source);
  if (!is_utf8(text, source)) text = from_windows_1252(text);
  for (const auto& [from, to] : {std::pair("\r\n", "\n"), {"\r", "\n"}, {"\xc2\xa0", " "}})
    text = replace_all(text, from, to);
  return text;
}

void for_each_line(std::string_view text, std::string_view source,
                   const std::function<void(std::string_view)>& visit) {
  for (std::int64_t number = 1; !text.empty(); ++number) {
    const std::size_t end = std::min(text.find('\n'), text.size());
    try {
      visit(text.substr(0, end));
    } catch (const Error& error) {
      throw bad_input("{}:{}: {}", source, number, error.what());
    }
    text.remove_prefix(std::min(end + 1, text.size()));
  }
}

std::optional<std::string> environment_value(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace lockstep
