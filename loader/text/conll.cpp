#include "loader/text/conll.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "base/names.h"
#include "base/random.h"
#include "base/text.h"
#include "base/unicode.h"
#include "loader/text/files.h"
#include "loader/text/vocabulary.h"

namespace lockstep {
namespace {

constexpr std::array kUniversalColumns{"id",    "form", "lemma",  "upos", "xpos",
                                       "feats", "head", "deprel", "deps", "misc"};

// An id is "7", or "7-8" for a word of several tokens, or "7.1" for a token that is not in the text.
bool is_token_id(std::string_view cell) {
  return !cell.empty() && cell.find_first_not_of("0123456789-.") == std::string_view::npos &&
         cell.find_first_of("-.") != 0;
}

// A line with tabs is split only at those, since a word of CoNLL-U may hold a space.
std::vector<std::string> columns_of_line(std::string_view line) {
  return split(composed(line), trim(line).find('\t') != std::string_view::npos ? "\t" : " ");
}

class Parser {
 public:
  Parser(bool universal, const std::vector<std::string>& columns, std::size_t word_column)
      : universal_(universal), asked_(columns), word_column_(word_column) {}

  void take(std::string_view line) {
    const std::vector<std::string> cells = columns_of_line(line);
    if (cells.empty() || cells[0] == "-DOCSTART-") return end_sentence();
    if (is_comment(line, cells)) return;
    if (columns_.empty()) choose_columns(cells);
    if (cells.size() != width_) throw bad_input("expected {} columns, not {}", width_, cells.size());
    if (universal_ && !is_token_id(cells[0]))
      throw bad_input("expected a token's number, not '{}'", cells[0]);
    if (universal_ && !parse_number<std::int64_t>(cells[0])) return;
    if (universal_ && cells[0] == "1") end_sentence();  // The blank line may have been lost.

    TaggedWord& word = sentence_.emplace_back(cells[word_column_ - 1]);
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
    if (sentence_.empty() && line.starts_with("# ") && line.find('=') != std::string_view::npos &&
        cells.size() != width_)
      return true;
    const bool spaced = line.find('\t') == std::string_view::npos;
    if (columns_.empty()) return spaced && (cells[0] == "#" || cells.size() == 1);
    return sentence_.empty() && spaced && (cells.size() != width_ || std::ranges::count(cells, "=") > 0);
  }

  void choose_columns(const std::vector<std::string>& cells) {
    universal_ = universal_ || (cells.size() == kUniversalColumns.size() && is_token_id(cells[0]));
    width_ = universal_ ? kUniversalColumns.size() : cells.size();
    if (width_ < 2) throw bad_input("expected a word and its tag, with a tab or a space between them");
    if (word_column_ == 0) word_column_ = universal_ ? 2 : 1;
    if (word_column_ > width_)
      throw bad_input("--word_column is {}, but this file has {} columns", word_column_, width_);
    if (asked_.empty())
      asked_ = {universal_ ? "upos" : std::to_string(word_column_ == width_ ? width_ - 1 : width_)};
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
    if (number >= (universal_ ? 3U : 1U) && number <= width_ && number != word_column_) return number - 1;
    throw bad_input(
        "--tag_columns: '{}' is not a column of tags; this file has {}, with the words in {} "
        "(--word_column){}",
        name, width_, word_column_, universal_ ? "; or name upos, xpos, feats or deprel" : "");
  }

  void end_sentence() {
    if (!sentence_.empty()) text_.sentences.push_back(std::exchange(sentence_, {}));
  }

  bool universal_;
  std::vector<std::string> asked_;
  std::size_t word_column_;  // counted from 1
  std::size_t width_ = 0;
  std::vector<std::size_t> columns_;
  Sentence sentence_;
  TaggedText text_;
};

// Checks the choice of columns: words vary more than tags do, and are not all numbers.
void check_columns(const TaggedText& text, const std::string& source, bool tags_named,
                   const ReadOptions& read_options) {
  constexpr std::size_t kManyTags = 200;
  std::set<std::string> words;
  std::set<std::string> tags;  // Only the first head's tags are checked.
  for (const TaggedWord& word : std::views::join(text.sentences)) {
    words.insert(word.form);
    tags.insert(word.tags.front());
  }
  const auto some = [](const std::set<std::string>& texts) {
    return some_of({texts.begin(), texts.end()}, 4);
  };
  const bool numbers = std::ranges::all_of(words, is_token_id);
  if (read_options.word_column == 0 && text.heads.front().starts_with("column") &&
      (numbers || words.size() < tags.size())) {
    read_options.ambiguous(
        bad_input("{}: the words would be {}, and the tags {}; say which column is which with --word_column "
                  "and --tag_columns",
                  source, some(words), some(tags)));
  }
  const TaggedWord& first = text.sentences.front().front();
  if (read_options.word_column == 0 &&
      std::ranges::count(split("word words token tokens form", " "), to_lower(first.form)) > 0 &&
      std::ranges::count(split("tag tags label labels ner pos", " "), to_lower(first.tags.front())) > 0) {
    read_options.ambiguous(
        bad_input("{} seems to begin with a header; delete it, or pass --word_column if '{}' is a word",
                  source, first.form));
  }
  if (!tags_named && (tags.size() == 1 || (tags.size() > kManyTags && 2 * tags.size() > words.size())))
    read_options.ambiguous(bad_input("{}: the tags in {} would be {}; name their column with --tag_columns",
                                     source, text.heads.front(), some(tags)));
}

}  // namespace

TaggedText parse_conll(std::string_view text, std::string_view source,
                       const std::vector<std::string>& columns, std::int64_t word_column) {
  Parser parser(to_lower(source).ends_with(".conllu"), columns, word_column);
  for_each_line(text, source, [&](std::string_view line) { parser.take(line); });
  TaggedText parsed = parser.finish();
  if (parsed.sentences.empty()) throw bad_input("{} holds no sentences", source);
  return parsed;
}

TaggedText read_conll(const fs::path& path, Split split, const std::vector<std::string>& columns,
                      const ReadOptions& read_options) {
  // A treebank has its raw text beside each CoNLL-U file.
  const std::vector<fs::path> files = text_files_of(
      path, split, {".conllu", ".conll", ".txt", ".tsv", ".iob", ".bio"}, {".conllu"}, read_options);
  TaggedText all;
  for (const fs::path& file : files) {
    TaggedText part = parse_conll(read_text_file(file, read_options.encoding, kMaxTextBytes), file.string(),
                                  columns, read_options.word_column);
    if (!all.heads.empty() && part.heads != all.heads)
      throw bad_input("{} has other columns than {}", file.string(), files.front().string());
    all.heads = part.heads;
    std::ranges::move(part.sentences, std::back_inserter(all.sentences));
  }
  read_options.mark_used("word_column");
  read_options.summary->origins[split] += fmt::format(", with tags in {}", fmt::join(all.heads, ", "));
  if (split == Split::kTrain) check_columns(all, files.front().string(), !columns.empty(), read_options);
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
