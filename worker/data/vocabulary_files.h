#pragma once

#include <optional>

#include "job/run_folder.h"
#include "loader/text/vocabulary.h"

namespace lockstep {

constexpr const char* kWordsFile = "vocab.txt";

struct VocabularySources {
  // Both paths may be empty.
  fs::path vocab_file;
  fs::path init_checkpoint;
  RunFolder run;
  bool trains;  // Training prefers the run's own export, and an evaluation prefers init_checkpoint.
  std::string encoding;
};

// Returns the vocabulary that was exported as `name` with the weights that will be loaded, if there is one,
// since their rows are in its order. For kWordsFile, vocab_file comes first.
std::optional<Vocabulary> find_vocabulary(const VocabularySources& sources, const std::string& name);

}  // namespace lockstep
