#include "loader/text/corpus.h"

#include <algorithm>

#include "base/text.h"
#include "base/unicode.h"
#include "loader/text/files.h"
#include "loader/text/token_file.h"

namespace lockstep {
namespace {

constexpr const char* kEndOfLine = "<eos>";

bool has_extension(const fs::path& file, std::string_view extension) {
  return to_lower(file.extension().string()) == extension;
}

bool holds_ids(const fs::path& file) { return has_extension(file, ".npy") || has_extension(file, ".bin"); }

void for_each_word(const std::vector<fs::path>& files, const std::string& encoding,
                   const std::function<void(const std::string&)>& visit) {
  for (const fs::path& file : files) {
    for_each_line(read_text_file(file, encoding, kMaxTextBytes), file.string(), [&](std::string_view line) {
      const std::vector<std::string> words = split(composed(line), " \t");
      std::ranges::for_each(words, visit);
      if (!words.empty()) visit(kEndOfLine);
    });
  }
}

}  // namespace

// Token files are preferred, since they are often made from the text beside them.
Corpus::Corpus(const fs::path& path, Split split, ReadOptions read_options)
    : read_options_(std::move(read_options)),
      split_(split),
      files_(text_files_of(path, split, {".tokens", ".raw", ".txt", ".npy", ".bin"}, {".npy", ".bin"},
                           read_options_)),
      is_text_(std::ranges::none_of(files_, holds_ids)) {
  if (files_.size() == 1 || !read_options_.files(split).empty()) return;
  for (const fs::path& file : files_) {
    const std::string name = to_lower(file.stem().string());
    if (std::ranges::none_of(lockstep::split("mask label length offset type_id", " "),
                             [&](const std::string& word) { return name.find(word) != std::string::npos; }))
      continue;
    read_options_.ambiguous(
        bad_input("{} would be read as more of the corpus; name the corpus's files in --{}_files",
                  file.string(), split == Split::kTrain ? "train" : "eval"));
  }
}

Vocabulary Corpus::vocabulary(std::int64_t limit) const {
  Vocabulary::Counts counts;
  for_each_word(files_, read_options_.encoding, [&](const std::string& word) { ++counts[word]; });
  return Vocabulary::by_frequency(counts, {kUnknownWord, kEndOfLine, kMaskWord}, limit);
}

Column Corpus::encode(const Vocabulary& vocabulary) const {
  const std::int32_t unknown = vocabulary.id_of(kUnknownWord);
  std::vector<std::int32_t> ids;
  for_each_word(files_, read_options_.encoding,
                [&](const std::string& word) { ids.push_back(vocabulary.find(word).value_or(unknown)); });
  return {files_.front().string(), array_of(Element::kInt32, std::move(ids))};
}

std::vector<Column> Corpus::tokens() const {
  std::vector<Column> runs;
  runs.reserve(files_.size());
  for (const fs::path& file : files_) runs.push_back({file.string(), read_token_file(file, read_options_)});
  const std::string type = fmt::format(", as {} ids", name_of(runs.front().values.type));
  if (std::string& origin = read_options_.summary->origins[split_]; !origin.ends_with(type)) origin += type;
  return runs;
}

std::int64_t Corpus::count_ids() const {
  std::int64_t count = 1;
  for (const Column& run : tokens()) {
    for (std::int64_t at = 0, id = 0; at < run.size(); ++at) {
      run.values.read_row(at, &id);
      if (id >= kMaxClasses)
        throw bad_input("{}: token {} is {}, which is too large for an id", run.name, at, id);
      count = std::max(count, id + 1);
    }
  }
  return count;
}

}  // namespace lockstep
