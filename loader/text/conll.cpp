#include "loader/text/conll.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/names.h"
#include "base/random.h"
#include "base/text.h"
#include "base/unicode.h"
#include "loader/formats/splits.h"
#include "loader/text/vocabulary.h"

namespace lockstep {
namespace {

constexpr std::array kUniversalColumns{"id",    "form", "lemma",  "upos", "xpos",
                                       "feats", "head", "deprel", "deps", "misc"};

// "7", or "7-8" for a word of several tokens, or "7.1" for a token that is not in the text.
bool is_token_id(std::string_view cell) {
  return !cell.empty() && cell.find_first_not_of("0123456789-.") == std::string_view::npos &&
         cell.find_first_of("-.") != 0;
}

// Tabs first, since a word of CoNLL-U may hold a space.
std::vector<std::string> columns_of_line(std::string_view line) {
  return split(composed(line), trim(line).find('\t') != std::string_view::npos ? "\t" : " ");
}

class Parser {
 public:
  Parser(bool universal, const std::vector<std::string>& columns) : universal_(universal), asked_(columns) {}

  void take(std::string_view line) {
    const std::vector<std::string> cells = columns_of_line(line);
    if (cells.empty() || cells[0] == "-DOCSTART-") return end_sentence();
    if (is_comment(line, cells)) return;
    if (columns_.empty()) choose_columns(cells);
    if (cells.size() != width_) throw bad_input("expected {} columns, not {}", width_, cells.size());
    if (universal_ && !is_token_id(cells[0]))
      throw bad_input("expected a token's number, not '{}'", cells[0]);
    if (universal_ && !parse_number<std::int64_t>(cells[0])) return;
    if (universal_ && cells[0] == "1") end_sentence();  // the blank line may have been lost

    TaggedWord& word = sentence_.emplace_back(cells[universal_ ? 1 : 0]);
    for (const std::size_t column : columns_) word.tags.push_back(cells[column]);
  }

  TaggedText finish() {
    end_sentence();
    return std::move(text_);
  }

 private:
  // In plain CoNLL, a word may well begin with #.
  bool is_comment(std::string_view line, const std::vector<std::string>& cells) const {
    if (!cells[0].starts_with('#')) return false;
    if (universal_) return true;
    const bool spaced = line.find('\t') == std::string_view::npos;
    if (columns_.empty()) return spaced && (cells[0] == "#" || cells.size() == 1);
    return sentence_.empty() && spaced && (cells.size() != width_ || std::ranges::count(cells, "=") > 0);
  }

  void choose_columns(const std::vector<std::string>& cells) {
    universal_ = universal_ || (cells.size() == kUniversalColumns.size() && is_token_id(cells[0]));
    width_ = universal_ ? kUniversalColumns.size() : cells.size();
    if (width_ < 2) throw bad_input("expected a word and its tag, with a tab or a space between them");
    if (asked_.empty()) asked_ = {universal_ ? "upos" : std::to_string(width_)};
    for (const std::string& name : asked_) {
      const std::size_t column = column_named(name);
      if (std::ranges::count(columns_, column) > 0) throw bad_input("--tag_columns names '{}' twice", name);
      columns_.push_back(column);
      text_.heads.push_back(universal_ ? kUniversalColumns.at(column) : fmt::format("column{}", column + 1));
    }
  }

  std::size_t column_named(const std::string& name) const {
    const auto* named = std::ranges::find(kUniversalColumns, to_lower(name));
    const std::size_t number = universal_ && named != kUniversalColumns.end()
                                   ? named - kUniversalColumns.begin() + 1
                                   : parse_number<std::size_t>(name).value_or(0);
    const std::size_t first = universal_ ? 3 : 2;
    if (number >= first && number <= width_) return number - 1;
    throw bad_input("--tag_columns: '{}' is not a column of tags; this file has {} to {}{}", name, first,
                    width_, universal_ ? ", or upos, xpos, feats and deprel" : "");
  }

  void end_sentence() {
    if (!sentence_.empty()) text_.sentences.push_back(std::exchange(sentence_, {}));
  }

  bool universal_;
  std::vector<std::string> asked_;
  std::size_t width_ = 0;
  std::vector<std::size_t> columns_;
  Sentence sentence_;
  TaggedText text_;
};

}  // namespace

TaggedText parse_conll(std::string_view text, std::string_view source,
                       const std::vector<std::string>& columns) {
  Parser parser(to_lower(source).ends_with(".conllu"), columns);
  for_each_line(text, source, [&](std::string_view line) { parser.take(line); });
  TaggedText parsed = parser.finish();
  if (parsed.sentences.empty()) throw bad_input("{} holds no sentences", source);
  return parsed;
}

TaggedText read_conll(const fs::path& path, Split split, const std::vector<std::string>& columns) {
  std::vector<fs::path> files =
      text_files_of(path, split, {".conllu", ".conll", ".txt", ".tsv", ".iob", ".bio"});
  // A treebank has its raw text beside each CoNLL-U file.
  const auto is_universal = [](const fs::path& file) { return to_lower(file.string()).ends_with(".conllu"); };
  if (std::ranges::any_of(files, is_universal)) std::erase_if(files, std::not_fn(is_universal));

  TaggedText all;
  for (const fs::path& file : files) {
    TaggedText part = parse_conll(read_text_file(file, kMaxTextBytes), file.string(), columns);
    if (!all.heads.empty() && part.heads != all.heads)
      throw bad_input("{} has other columns than {}", file.string(), files.front().string());
    all.heads = part.heads;
    std::ranges::move(part.sentences, std::back_inserter(all.sentences));
  }
  return all;
}

TaggedText noise_sentences(Split split, std::int64_t longest, const std::vector<std::string>& columns) {
  constexpr int kSentences = 251;
  constexpr int kWords = 1000;
  constexpr int kTags = 17;
  Random random(Purpose::kGeneratedData, {static_cast<std::int64_t>(split)});
  TaggedText text{columns.empty() ? std::vector<std::string>{"upos"} : columns,
                  std::vector<Sentence>(kSentences)};
  for (Sentence& sentence : text.sentences) {
    sentence.resize(1 + random.below(longest));
    for (TaggedWord& word : sentence) {
      word = {fmt::format("w{}", random.below(kWords)), std::vector<std::string>(text.heads.size())};
      for (std::string& tag : word.tags) tag = fmt::format("t{}", random.below(kTags));
    }
  }
  return text;
}

}  // namespace lockstep
