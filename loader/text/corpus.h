#pragma once

#include "base/files.h"
#include "loader/columns.h"
#include "loader/read_options.h"
#include "loader/text/vocabulary.h"

namespace lockstep {

constexpr const char* kMaskWord = "<mask>";

// A corpus is the files of one split: either text with spaces between words, or memory-mapped token files.
class Corpus {
 public:
  Corpus(const fs::path& path, Split split, ReadOptions read_options = {});

  bool is_text() const { return is_text_; }

  // Builds the vocabulary of a text corpus. It starts with <unk>, <eos> and <mask>.
  Vocabulary vocabulary(std::int64_t limit) const;
  // Encodes a text corpus as one run of ids, in which each line that is not blank ends with <eos>.
  Column encode(const Vocabulary& vocabulary) const;

  // Returns a run of ids for each token file, named after the file.
  std::vector<Column> tokens() const;
  // Returns one more than the largest id in the token files. It reads all of them.
  std::int64_t count_ids() const;

 private:
  ReadOptions read_options_;
  Split split_;
  std::vector<fs::path> files_;
  bool is_text_;
};

}  // namespace lockstep
