#pragma once

#include <string>
#include <string_view>

// These functions take UTF-8. Except for is_ascii() and last_characters(), they throw bad input for anything
// else.
namespace lockstep {

bool is_ascii(std::string_view text);

// Returns the text in NFC, so that an accent is the same however it was typed, without byte-order marks.
std::string composed(std::string_view text);
// Returns the text in NFD, in which macOS writes file names.
std::string decomposed(std::string_view text);
// Returns the text in NFKC with its case folded, which removes differences of case, width and the like.
std::string folded(std::string_view text);

std::string_view last_characters(std::string_view text, int count);

// Writes X for a run of capitals, x for other letters, d for digits, p for the rest: "Win-95" gives "Xxpd".
std::string letter_pattern(std::string_view text);

}  // namespace lockstep
