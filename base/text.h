#pragma once

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lockstep {

std::string_view version();

std::string to_lower(std::string_view text);
std::string_view trim(std::string_view text);

// Returns the non-empty, trimmed pieces between any of `separators`.
std::vector<std::string> split(std::string_view text, std::string_view separators);

// Returns the text quoted where it must be, and with an apostrophe before what a spreadsheet would run as a
// formula.
std::string csv_cell(std::string_view text);

// Escapes the text for an element's content or a quoted attribute.
std::string html_text(std::string_view text);

// Returns text such as "1 rank", "2 ranks".
std::string count_of(std::int64_t count, std::string_view noun);

// Returns text such as "512 KiB", "3.5 MiB", "1.25 GiB".
std::string size_text(std::int64_t bytes);

// Returns text such as "a, b and 3 more".
std::string some_of(std::vector<std::string> items, std::size_t most);

// This bad input is a file whose bytes are not text in the encoding that it was read in.
class EncodingError : public Error {
 public:
  explicit EncodingError(const std::string& message) : Error(ExitCode::kBadInput, message) {}
};

// Converts from `encoding`, which is a name that iconv knows. Throws bad input that names `source` and the
// line.
std::string to_utf8(std::string bytes, const char* encoding, std::string_view source);

// This is the value of --encoding, which may be empty. A file that the setting does not apply to has no
// value.
using Encoding = std::optional<std::string>;

// Returns a file that a person wrote as UTF-8, with LF line ends and plain spaces for no-break ones. The file
// is UTF-8, or what its byte-order mark says, or else in `encoding`. Anything else is bad input that names
// the line.
std::string read_text_file(const std::filesystem::path& path, const Encoding& encoding = {},
                           std::size_t limit = std::size_t{4} << 20);
// Does the same for a file's bytes. `source` names the file in errors.
std::string decode_text(std::string bytes, std::string_view source, const Encoding& encoding = {});

// Visits each line without its end. Bad input that `visit` throws gets "source:line: " in front.
void for_each_line(std::string_view text, std::string_view source,
                   const std::function<void(std::string_view)>& visit);

// Returns the value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment_value(const char* name);

// Returns nothing unless all of `text` is one number.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace lockstep
