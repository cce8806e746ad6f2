#include "loader/text/sentences.h"

#include <algorithm>
#include <ranges>

#include "base/checksum.h"
#include "base/random.h"
#include "base/text.h"
#include "base/unicode.h"
#include "loader/sample_order.h"

namespace lockstep {
namespace {

constexpr std::int64_t kFeatures = kWordFeatures.size();
// Word dropout hides all features only this often, since an unknown word usually has a known ending.
constexpr double kShareWithoutAnyFeature = 0.2;

std::array<std::string, kFeatures> features_of(const std::string& form) {
  const std::string word = folded(form);
  const auto ending = [&](int count) { return std::string(trim(last_characters(word, count))); };
  return {word, ending(3), ending(2), letter_pattern(form)};
}

}  // namespace

Lexicon Lexicon::of(const TaggedText& training, std::int64_t most_words) {
  std::vector<Vocabulary::Counts> features(kFeatures);
  std::vector<Vocabulary::Counts> tags(training.heads.size());
  for (const TaggedWord& word : std::views::join(training.sentences)) {
    for (std::size_t i = 0; const std::string& feature : features_of(word.form)) ++features[i++][feature];
    for (std::size_t i = 0; const std::string& tag : word.tags) ++tags[i++][tag];
  }
  Lexicon lexicon;
  for (const auto& counts : features)
    lexicon.features.push_back(Vocabulary::by_frequency(counts, {kUnknownWord}, most_words));
  for (const auto& counts : tags) lexicon.tags.push_back(Vocabulary::by_frequency(counts));
  return lexicon;
}

Sentences::Sentences(const TaggedText& text, const Lexicon& lexicon, Options options)
    : options_(options), heads_(std::ssize(lexicon.tags)) {
  for (const Sentence& sentence : text.sentences) {
    for (const TaggedWord& word : sentence) {
      for (std::size_t i = 0; const std::string& feature : features_of(word.form)) {
        const Vocabulary& known = lexicon.features[i++];
        features_.push_back(known.find(feature).value_or(known.id_of(kUnknownWord)));
      }
      for (std::size_t i = 0; const std::string& tag : word.tags)
        tags_.push_back(lexicon.tags[i++].find(tag).value_or(kUnseenTag));
    }
    const std::int64_t pieces = divide_up(std::ssize(sentence), options.length);
    for (std::int64_t piece = 0; piece < pieces; ++piece)
      starts_.push_back(starts_.back() + share_of(std::ssize(sentence), pieces, piece).size);
  }
  for (const Vocabulary& known : lexicon.features) unknown_.push_back(known.id_of(kUnknownWord));
}

std::vector<Field> Sentences::fields() const {
  return {{Field::Type::kInt64, {options_.length, kFeatures}, "features"},
          {Field::Type::kInt64, {options_.length, heads_}, "tags"}};
}

std::string Sentences::fingerprint() const {
  Checksum checksum;
  checksum.add(bytes_of(std::span(features_)))
      .add(bytes_of(std::span(tags_)))
      .add(bytes_of(std::span(starts_)));
  return checksum.hex();
}

void Sentences::read(SampleKey key, std::span<std::byte* const> places) const {
  const std::int64_t begin = starts_[key.id % pieces()];
  const std::int64_t words = starts_[(key.id % pieces()) + 1] - begin;
  auto* features = reinterpret_cast<std::int64_t*>(places[0]);
  auto* tags = reinterpret_cast<std::int64_t*>(places[1]);
  std::fill_n(features, options_.length * kFeatures, 0);
  std::fill_n(tags, options_.length * heads_, kPadding);
  std::copy_n(&features_[begin * kFeatures], words * kFeatures, features);
  std::copy_n(&tags_[begin * heads_], words * heads_, tags);

  Random random(Purpose::kTokenMask, {options_.seed, key.epoch, key.id});
  for (std::int64_t word = 0; word < words; ++word) {
    const double draw = random.uniform(0, 1);
    if (draw >= options_.word_dropout) continue;
    std::copy_n(unknown_.begin(), draw < kShareWithoutAnyFeature * options_.word_dropout ? kFeatures : 1,
                features + (word * kFeatures));
  }
}

}  // namespace lockstep
