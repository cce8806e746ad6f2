#pragma once

#include <string>
#include <string_view>

// Each of these takes UTF-8, and throws bad input for anything else.
namespace lockstep {

// In normal form C, so that an accent is the same however it was typed, and without byte-order marks.
std::string composed(std::string_view text);
// The same, without differences of case, or of width and the like.
std::string folded(std::string_view text);

std::string_view last_characters(std::string_view text, int count);

// X for a run of capitals, x for one of other letters, d for digits and p for the rest: "Xxpd" for "Win-95".
std::string letter_pattern(std::string_view text);

}  // namespace lockstep
