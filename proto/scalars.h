#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// A setting's single values, from and to text. The parsers throw bad input.
namespace lockstep {

bool parse_switch(const std::string& word);
double parse_real(const std::string& word);
// Takes 1e3 and 20.0 too, as long as the value is exact.
std::int64_t parse_whole(const std::string& word);
// `range` is written as in the schema: "[0,1)".
void check_range(double value, std::string_view range);

// With a decimal point, without which YAML 1.1 readers take 1e-05 for text.
std::string real_text(double value);
std::string string_text(const std::string& value);

}  // namespace lockstep
