#pragma once

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

std::string_view version();

std::string to_lower(std::string_view text);
std::string_view trim(std::string_view text);

// The non-empty, trimmed pieces between any of `separators`.
std::vector<std::string> split(std::string_view text, std::string_view separators);

// Quoted where it must be, and with an apostrophe before what a spreadsheet would run as a formula.
std::string csv_cell(std::string_view text);

// For an element's content or a quoted attribute.
std::string html_text(std::string_view text);

// "1 rank", "2 ranks".
std::string count_of(std::int64_t count, std::string_view noun);

// "512 KiB", "3.5 MiB", "1.25 GiB".
std::string size_text(std::int64_t bytes);

// "a, b and 3 more".
std::string some_of(std::vector<std::string> items, std::size_t most);

// Throws bad input that names `source` and the line. `encoding` is iconv's name.
std::string to_utf8(std::string bytes, const char* encoding, std::string_view source);

// A file that a person wrote, as UTF-8 with LF line ends. Takes byte-order marks, UTF-16, Windows-1252, CRLF,
// CR and no-break spaces.
std::string read_text_file(const std::filesystem::path& path, std::size_t limit = std::size_t{4} << 20);
// The same for a file's bytes. `source` names it in errors.
std::string decode_text(std::string bytes, std::string_view source);

// Visits each line without its end. Bad input that `visit` throws gets "source:line: " in front.
void for_each_line(std::string_view text, std::string_view source,
                   const std::function<void(std::string_view)>& visit);

// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment_value(const char* name);

// Empty unless all of `text` is one number.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace lockstep
