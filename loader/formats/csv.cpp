#include "loader/formats/csv.h"

#include <algorithm>
#include <map>

#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::size_t kMaxTableBytes = std::size_t{1} << 30;
constexpr std::size_t kSniffedBytes = 1 << 16;
constexpr std::string_view kSeparatorHint = "sep=";  // Excel may write this as the first line.

// Returns the separator that is on most lines, outside quotes. A comma loses a tie, since it may be a decimal
// comma. Spaces count only where most lines have none of the others.
char sniff_separator(std::string_view text) {
  if (text.starts_with(kSeparatorHint) && text.size() > kSeparatorHint.size())
    return text[kSeparatorHint.size()];
  const auto lines_with = [&](char separator) {
    int lines = 0;
    bool quoted = false;
    bool seen = false;
    for (const char c : text.substr(0, kSniffedBytes)) {
      if (c == '"') quoted = !quoted;
      if (c == '\n' && !quoted) seen = false;
      if (c == separator && !quoted && !std::exchange(seen, true)) ++lines;
    }
    return lines;
  };
  const char best = std::ranges::max({'\t', ';', ',', '|'}, {}, lines_with);
  return lines_with(' ') > 2 * lines_with(best) ? ' ' : best;
}

}  // namespace

CsvReader::CsvReader(fs::path path, const std::string& encoding)
    : path_(std::move(path)),
      text_(read_text_file(path_, encoding, kMaxTableBytes)),
      separator_(sniff_separator(text_)) {}

bool CsvReader::next(std::vector<std::string>& cells) {
  while (at_ < text_.size()) {
    read_row(cells);
    if (!std::ranges::all_of(cells, &std::string::empty)) return true;
  }
  return false;
}

void CsvReader::read_row(std::vector<std::string>& cells) {
  row_line_ = line_++;
  cells.assign(1, {});
  while (at_ < text_.size()) {
    const char c = text_[at_++];
    if (c == '\n') break;
    if (c == separator_) {
      if (c != ' ' || !cells.back().empty()) cells.emplace_back();
    } else if (c == '"' && trim(cells.back()).empty()) {
      read_quoted(cells.back());
    } else {
      cells.back() += c;
    }
  }
  for (std::string& cell : cells) cell = std::string(trim(cell));
}

void CsvReader::read_quoted(std::string& cell) {
  while (at_ < text_.size()) {
    const char c = text_[at_++];
    if (c == '"' && text_[at_] != '"') return;
    if (c == '"') ++at_;
    if (c == '\n') ++line_;
    cell += c;
  }
  throw error("a quotation mark is never closed");
}

}  // namespace lockstep
