#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace lockstep {

constexpr std::size_t kMaxTextBytes = std::size_t{1} << 30;  // of one file
constexpr const char* kUnknownWord = "<unk>";

// Words by number.
class Vocabulary {
 public:
  using Counts = std::unordered_map<std::string, std::int64_t>;

  // `reserved`, and then the most frequent words, up to `limit` in all unless that is 0.
  static Vocabulary by_frequency(const Counts& counts, const std::vector<std::string>& reserved = {},
                                 std::int64_t limit = 0);
  // From text(). Throws bad input that names `source` and the line.
  static Vocabulary parse(std::string_view text, std::string_view source);

  std::int64_t size() const { return std::ssize(words_); }
  const std::vector<std::string>& words() const { return words_; }
  std::optional<std::int32_t> find(const std::string& word) const;
  // Throws bad input for a word that it lacks.
  std::int32_t id_of(const std::string& word) const;
  // A word on each line.
  std::string text() const;

 private:
  bool add(const std::string& word);

  std::vector<std::string> words_;
  std::unordered_map<std::string, std::int32_t> ids_;
};

}  // namespace lockstep
