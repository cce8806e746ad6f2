#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// These functions convert a setting's single values to and from text. The parsers throw bad input.
namespace lockstep {

bool parse_switch(const std::string& word);
double parse_real(const std::string& word);
// Parses an integer. It also takes 1e3 and 20.0, as long as the value is exact.
std::int64_t parse_whole(const std::string& word);
// Throws bad input unless `value` is in `range`, which is written as in the schema: "[0,1)".
void check_range(double value, std::string_view range);

// Formats `value` with a decimal point, without which YAML 1.1 readers take 1e-05 for text.
std::string real_text(double value);
std::string string_text(const std::string& value);

}  // namespace lockstep
