#include "proto/scalars.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Rewrites numbers such as 10_000 and 0x10, which Python and YAML 1.1 take, as plain decimals.
std::string plain_number(std::string word) {
  if (!word.starts_with('_') && !word.ends_with('_')) std::erase(word, '_');
  std::int64_t number = 0;
  const char* end = word.data() + word.size();
  if (word.size() < 3 || !word.starts_with("0x")) return word;
  const auto [stop, error] = std::from_chars(word.data() + 2, end, number, 16);
  return stop == end && error == std::errc() ? std::to_string(number) : word;
}

}  // namespace

bool parse_switch(const std::string& word) {
  const std::string lower = to_lower(word);
  if (lower == "true" || lower == "yes" || lower == "on" || lower == "1") return true;
  if (lower == "false" || lower == "no" || lower == "off" || lower == "0") return false;
  throw bad_input("expected true or false, not '{}'", word);
}

double parse_real(const std::string& word) {
  const auto number = parse_number<double>(plain_number(word));
  if (!number || !std::isfinite(*number)) throw bad_input("expected a number, not '{}'", word);
  return *number;
}

std::int64_t parse_whole(const std::string& word) {
  if (const auto number = parse_number<std::int64_t>(plain_number(word))) return *number;
  const auto real = parse_number<double>(plain_number(word));
  if (real && std::abs(*real) <= 0x1p53 && *real == std::trunc(*real))
    return static_cast<std::int64_t>(*real);
  throw bad_input("expected a whole number, not '{}'", word);
}

void check_range(double value, std::string_view range) {
  if (range.empty()) return;
  const std::size_t comma = range.find(',');
  const std::string_view low = range.substr(1, comma - 1);
  const std::string_view high = range.substr(comma + 1, range.size() - comma - 2);
  const bool low_open = range.front() == '(';
  const bool high_open = range.back() == ')';
  if (const auto bound = parse_number<double>(low); bound && (low_open ? value <= *bound : value < *bound)) {
    throw bad_input("must be {} {}, not {}", low_open ? "above" : "at least", low, value);
  }
  if (const auto bound = parse_number<double>(high);
      bound && (high_open ? value >= *bound : value > *bound)) {
    throw bad_input("must be {} {}, not {}", high_open ? "below" : "at most", high, value);
  }
}

std::string real_text(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

std::string string_text(const std::string& value) {
  const bool plain =
      !value.empty() && std::isalpha(static_cast<unsigned char>(value.front())) != 0 &&
      std::ranges::all_of(value, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
  YAML::Emitter emitter;
  if (!plain) emitter << YAML::DoubleQuoted;
  emitter << value;
  return emitter.c_str();
}

}  // namespace lockstep
