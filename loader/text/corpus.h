#pragma once

#include "base/files.h"
#include "loader/columns.h"
#include "loader/read_options.h"
#include "loader/text/vocabulary.h"

namespace lockstep {

constexpr const char* kMaskWord = "<mask>";

// The files of one split: text of words between spaces, or token files, which are mapped.
class Corpus {
 public:
  Corpus(const fs::path& path, Split split, ReadOptions read_options = {});

  bool is_text() const { return is_text_; }

  // Of text. It starts with <unk>, <eos> and <mask>.
  Vocabulary vocabulary(std::int64_t limit) const;
  // Of text: one run of ids, in which each line that is not blank ends with <eos>.
  Column encode(const Vocabulary& vocabulary) const;

  // Of token files: a run of ids for each, named after it.
  std::vector<Column> tokens() const;
  // One more than their largest id. Reads all of them.
  std::int64_t count_ids() const;

 private:
  ReadOptions read_options_;
  Split split_;
  std::vector<fs::path> files_;
  bool is_text_;
};

}  // namespace lockstep
