#include "loader/text/vocabulary.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "base/unicode.h"

namespace lockstep {

Vocabulary Vocabulary::by_frequency(const Counts& counts, const std::vector<std::string>& reserved,
                                    std::int64_t limit) {
  if (limit > 0 && limit <= std::ssize(reserved))
    throw bad_input("a vocabulary of {} has no room beside {}", limit, fmt::join(reserved, ", "));
  std::vector<std::pair<std::int64_t, std::string>> ranked;
  ranked.reserve(counts.size());
  for (const auto& [word, count] : counts) ranked.emplace_back(-count, word);
  std::ranges::sort(ranked);

  Vocabulary vocabulary;
  for (const std::string& word : reserved) vocabulary.add(word);
  for (const auto& [rank, word] : ranked) {
    if (limit == 0 || vocabulary.size() < limit) vocabulary.add(word);
  }
  return vocabulary;
}

Vocabulary Vocabulary::parse(std::string_view text, std::string_view source) {
  Vocabulary vocabulary;
  for_each_line(text, source, [&](std::string_view line) {
    const std::string word = composed(trim(line));
    if (!word.empty() && !vocabulary.add(word)) throw bad_input("'{}' stands here for the second time", word);
  });
  return vocabulary;
}

bool Vocabulary::add(const std::string& word) {
  const bool added = ids_.try_emplace(word, words_.size()).second;
  if (added) words_.push_back(word);
  return added;
}

std::optional<std::int32_t> Vocabulary::find(const std::string& word) const {
  const auto found = ids_.find(word);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::int32_t Vocabulary::id_of(const std::string& word) const {
  if (const auto id = find(word)) return *id;
  throw bad_input("the vocabulary has no line that says {}", word);
}

std::string Vocabulary::text() const { return fmt::format("{}\n", fmt::join(words_, "\n")); }

}  // namespace lockstep
