#pragma once

#include <array>

#include "loader/text/conll.h"
#include "loader/text/vocabulary.h"

namespace lockstep {

// The tagger sees these features of a word. The last three let it guess at a word that it has never met.
constexpr std::array kWordFeatures{"word", "last_three", "last_two", "pattern"};

constexpr std::int64_t kPadding = -1;
constexpr std::int64_t kUnseenTag = -2;  // This marks a tag that the training data lacks.

struct Lexicon {
  std::vector<Vocabulary> features;  // in the order of kWordFeatures
  std::vector<Vocabulary> tags;      // indexed by head

  static Lexicon of(const TaggedText& training, std::int64_t most_words);
};

// A sample has two int64 fields: features [length, 4], and tags [length, heads] padded with kPadding. A
// longer sentence becomes several samples.
class Sentences : public Dataset {
 public:
  struct Options {
    std::int64_t length;
    std::int64_t seed;
    double word_dropout;
    std::int64_t samples = 0;  // Unless this is 0, the sentences repeat to make this many samples.
  };

  Sentences(const TaggedText& text, const Lexicon& lexicon, Options options);

  std::int64_t size() const override { return options_.samples > 0 ? options_.samples : pieces(); }
  std::vector<Field> fields() const override;
  std::string fingerprint() const override;
  void read(SampleKey key, std::span<std::byte* const> places) const override;

 private:
  std::int64_t pieces() const { return std::ssize(starts_) - 1; }

  Options options_;
  std::int64_t heads_;
  std::vector<std::int32_t> unknown_;  // id of <unk>, indexed by feature
  std::vector<std::int32_t> features_;
  std::vector<std::int32_t> tags_;
  std::vector<std::int64_t> starts_{0};  // Each piece starts at this word; a last entry marks the end.
};

}  // namespace lockstep
