#pragma once

#include <optional>

#include "job/run_folder.h"
#include "loader/text/vocabulary.h"

namespace lockstep {

constexpr const char* kWordsFile = "vocab.txt";

struct VocabularySources {
  fs::path vocab_file;       // may be empty
  fs::path init_checkpoint;  // may be empty
  RunFolder run;
  bool trains;  // and so resumes the run, where an evaluation takes init_checkpoint
};

// The vocabulary that was exported as `name` with the weights that will be loaded, since their rows are in
// its order. For kWordsFile, vocab_file comes first. Empty if there is none.
std::optional<Vocabulary> find_vocabulary(const VocabularySources& sources, const std::string& name);

}  // namespace lockstep
