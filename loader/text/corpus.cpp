#include "loader/text/corpus.h"

#include <algorithm>

#include "base/text.h"
#include "base/unicode.h"
#include "loader/formats/npy.h"
#include "loader/formats/splits.h"

namespace lockstep {
namespace {

constexpr const char* kEndOfLine = "<eos>";

bool has_extension(const fs::path& file, std::string_view extension) {
  return to_lower(file.extension().string()) == extension;
}

bool holds_ids(const fs::path& file) { return has_extension(file, ".npy") || has_extension(file, ".bin"); }

void for_each_word(const std::vector<fs::path>& files, const std::function<void(const std::string&)>& visit) {
  for (const fs::path& file : files) {
    for_each_line(read_text_file(file, kMaxTextBytes), file.string(), [&](std::string_view line) {
      const std::vector<std::string> words = split(composed(line), " \t");
      std::ranges::for_each(words, visit);
      if (!words.empty()) visit(kEndOfLine);
    });
  }
}

Array ids_in(const fs::path& file) {
  const SharedBytes bytes = InputFile(file).map();
  try {
    if (has_extension(file, ".bin")) {
      if (bytes.view.size() % 2 != 0) throw bad_input("its length is odd, so it does not hold 16-bit ids");
      return {Element::kUint16, {std::ssize(bytes.view) / 2}, {1}, bytes.view, bytes.owner};
    }
    Array array = read_npy(bytes);
    if (is_floating(array.type) || array.shape.size() != 1)
      throw bad_input("expected integers in one dimension; save ids.ravel()");
    return array;
  } catch (const Error& error) {
    throw bad_input("cannot read {}: {}", file.string(), error.what());
  }
}

}  // namespace

Corpus::Corpus(const fs::path& path, Split split)
    : files_(text_files_of(path, split, {".tokens", ".raw", ".txt", ".npy", ".bin"})),
      is_text_(std::ranges::none_of(files_, holds_ids)) {
  // Token files are often made from the text beside them.
  if (!is_text_) std::erase_if(files_, std::not_fn(holds_ids));
}

Vocabulary Corpus::vocabulary(std::int64_t limit) const {
  Vocabulary::Counts counts;
  for_each_word(files_, [&](const std::string& word) { ++counts[word]; });
  return Vocabulary::by_frequency(counts, {kUnknownWord, kEndOfLine, kMaskWord}, limit);
}

Column Corpus::encode(const Vocabulary& vocabulary) const {
  const std::int32_t unknown = vocabulary.id_of(kUnknownWord);
  std::vector<std::int32_t> ids;
  for_each_word(files_,
                [&](const std::string& word) { ids.push_back(vocabulary.find(word).value_or(unknown)); });
  return {files_.front().string(), array_of(Element::kInt32, std::move(ids))};
}

std::vector<Column> Corpus::tokens() const {
  std::vector<Column> runs;
  runs.reserve(files_.size());
  for (const fs::path& file : files_) runs.push_back({file.string(), ids_in(file)});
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
