#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "loader/dataset.h"
#include "loader/read_options.h"

namespace lockstep {

struct TaggedWord {
  std::string form;
  std::vector<std::string> tags;  // indexed by head
};
using Sentence = std::vector<TaggedWord>;

struct TaggedText {
  std::vector<std::string> heads;  // e.g. "upos" or "column4"
  std::vector<Sentence> sentences;
};

// Parses text with a word on each line and a blank line after each sentence. It is CoNLL-U, or CoNLL's
// columns with the word first or in `word_column`. `columns` are CoNLL-U's names, or numbers from 1. Throws
// bad input that names `source` and the line.
TaggedText parse_conll(std::string_view text, std::string_view source,
                       const std::vector<std::string>& columns, std::int64_t word_column = 0);

TaggedText read_conll(const fs::path& path, Split split, const std::vector<std::string>& columns,
                      const ReadOptions& read_options = {});

// Generates a few hundred sentences of random words and tags.
TaggedText noise_sentences(Split split, std::int64_t longest, const std::vector<std::string>& columns);

}  // namespace lockstep
