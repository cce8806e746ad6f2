#include "base/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

const utf8proc_uint8_t* units(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

utf8proc_ssize_t checked(utf8proc_ssize_t length) {
  if (length < 0) throw bad_input("this is not valid UTF-8");
  return length;
}

std::string mapped(std::string_view text, unsigned options) {
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t length =
      checked(utf8proc_map(units(text), std::ssize(text), &result,
                           static_cast<utf8proc_option_t>(options | UTF8PROC_STABLE)));  // NOLINT(*EnumCast*)
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  std::string normal(reinterpret_cast<const char*>(result), length);
  // Files that were joined with cat have byte-order marks in the middle.
  for (std::size_t at = 0; (at = normal.find(kByteOrderMark, at)) != std::string::npos;)
    normal.erase(at, kByteOrderMark.size());
  return normal;
}

char kind_of(utf8proc_int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  if (category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LT) return 'X';
  if (category >= UTF8PROC_CATEGORY_LL && category <= UTF8PROC_CATEGORY_ME) return 'x';
  return category == UTF8PROC_CATEGORY_ND ? 'd' : 'p';
}

}  // namespace

bool is_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; });
}

std::string composed(std::string_view text) {
  return is_ascii(text) ? std::string(text) : mapped(text, UTF8PROC_COMPOSE);
}

std::string decomposed(std::string_view text) { return mapped(text, UTF8PROC_DECOMPOSE); }

std::string folded(std::string_view text) {
  return is_ascii(text) ? to_lower(text)
                        : mapped(text, UTF8PROC_COMPOSE | UTF8PROC_CASEFOLD | UTF8PROC_COMPAT);
}

std::string_view last_characters(std::string_view text, int count) {
  std::size_t begin = text.size();
  while (begin > 0 && count > 0) {
    if ((static_cast<unsigned char>(text[--begin]) & 0xc0) != 0x80) --count;
  }
  return text.substr(begin);
}

std::string letter_pattern(std::string_view text) {
  std::string pattern;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    text.remove_prefix(checked(utf8proc_iterate(units(text), std::ssize(text), &code)));
    if (!pattern.ends_with(kind_of(code))) pattern += kind_of(code);
  }
  return pattern;
}

}  // namespace lockstep
