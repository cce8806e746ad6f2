#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace lockstep {

constexpr std::size_t kMaxTextBytes = std::size_t{1} << 30;  // per file
constexpr const char* kUnknownWord = "<unk>";

// Maps words to ids and back.
class Vocabulary {
 public:
  using Counts = std::unordered_map<std::string, std::int64_t>;

  // Takes the `reserved` words and then the most frequent ones, up to `limit` in all unless that is 0.
  static Vocabulary by_frequency(const Counts& counts, const std::vector<std::string>& reserved = {},
                                 std::int64_t limit = 0);
  // Parses the output of text(). Throws bad input that names `source` and the line.
  static Vocabulary parse(std::string_view text, std::string_view source);

  std::int64_t size() const { return std::ssize(words_); }
  const std::vector<std::string>& words() const { return words_; }
  std::optional<std::int32_t> find(const std::string& word) const;
  // Throws bad input for a word that the vocabulary lacks.
  std::int32_t id_of(const std::string& word) const;
  // Returns the words, one on each line.
  std::string text() const;

 private:
  bool add(const std::string& word);

  std::vector<std::string> words_;
  std::unordered_map<std::string, std::int32_t> ids_;
};

}  // namespace lockstep
