#include "base/text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>
#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>

#include "base/files.h"

namespace lockstep {
namespace {

constexpr std::size_t kMostGrowth = 4;  // A byte of another encoding takes up to so many of UTF-8.

// A line ends with LF, CRLF or CR.
std::int64_t line_of_end(std::string_view text) {
  return 1 + std::max(std::ranges::count(text, '\n'), std::ranges::count(text, '\r'));
}

// Returns the length of the text's beginning that is UTF-8. A zero byte ends it, as in UTF-16 without its
// mark.
std::size_t utf8_prefix(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  std::int64_t at = 0;
  for (utf8proc_int32_t code = 0; at < std::ssize(text);) {
    const std::int64_t length = utf8proc_iterate(bytes + at, std::ssize(text) - at, &code);
    if (length < 0 || code == 0) break;
    at += length;
  }
  return at;
}

}  // namespace

std::string_view version() { return LOCKSTEP_VERSION; }

std::string to_lower(std::string_view text) { return absl::AsciiStrToLower(text); }

// Abseil's would strip form feeds too, which belong to words in the vocabularies that runs have stored.
std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> pieces;
  for (const std::string_view piece : absl::StrSplit(text, absl::ByAnyChar(separators))) {
    if (!trim(piece).empty()) pieces.emplace_back(trim(piece));
  }
  return pieces;
}

std::string csv_cell(std::string_view text) {
  const bool formula = text.find_first_of("=+-@\t\r") == 0 && !parse_number<double>(text);
  const std::string cell = (formula ? "'" : "") + absl::StrReplaceAll(text, {{"\"", "\"\""}});
  return text.find_first_of(",\"\n\r") == std::string_view::npos ? cell : '"' + cell + '"';
}

std::string html_text(std::string_view text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string size_text(std::int64_t bytes) {
  const double kibibytes = static_cast<double>(bytes) / (1 << 10);
  if (kibibytes < (1 << 10)) return fmt::format("{:.0f} KiB", kibibytes);
  if (kibibytes < (1 << 20)) return fmt::format("{:.1f} MiB", kibibytes / (1 << 10));
  return fmt::format("{:.2f} GiB", kibibytes / (1 << 20));
}

std::string some_of(std::vector<std::string> items, std::size_t most) {
  const std::string more = items.size() > most ? fmt::format(" and {} more", items.size() - most) : "";
  items.resize(std::min(items.size(), most));
  return fmt::format("{}{}", fmt::join(items, ", "), more);
}

std::string to_utf8(std::string bytes, const char* encoding, std::string_view source) {
  iconv_t converter = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    throw bad_input("{}: this host knows no encoding '{}'; iconv --list names them", source, encoding);
  std::string text(kMostGrowth * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  ::iconv(converter, &from, &unread, &to, &room);
  ::iconv_close(converter);
  text.resize(text.size() - room);
  if (unread > 0)
    throw EncodingError(fmt::format("{}:{}: this line is not {}; save the file as UTF-8", source,
                                    line_of_end(text), encoding));
  return text;
}

std::string read_text_file(const fs::path& path, const Encoding& encoding, std::size_t limit) {
  return decode_text(read_file(path, limit), path.string(), encoding);
}

std::string decode_text(std::string bytes, std::string_view source, const Encoding& encoding) {
  using namespace std::string_view_literals;
  std::string text = std::move(bytes);
  if (text.starts_with("\xff\xfe\0\0"sv) || text.starts_with("\0\0\xfe\xff"sv)) {
    text = to_utf8(std::move(text), "UTF-32", source);
  } else if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    text = to_utf8(std::move(text), "UTF-16", source);
  } else if (text.starts_with("\xef\xbb\xbf")) {
    text.erase(0, 3);
  } else if (encoding && !encoding->empty() && utf8_prefix(text) < text.size()) {
    text = to_utf8(std::move(text), encoding->c_str(), source);
  }
  if (const std::size_t sound = utf8_prefix(text); sound < text.size()) {
    constexpr std::string_view kHint =
        ", or if all of it is in another encoding, give --encoding windows-1252, cp932, gbk, utf-16le or the "
        "like";
    throw EncodingError(fmt::format("{}:{}: this line is not UTF-8 text; save the file as UTF-8{}", source,
                                    line_of_end(std::string_view(text).substr(0, sound)),
                                    encoding && encoding->empty() ? kHint : ""));
  }
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}, {"\xc2\xa0", " "}}, &text);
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
