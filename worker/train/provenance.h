#pragma once

#include "base/safetensors.h"
#include "proto/layers.h"
#include "worker/step/task.h"

// These functions store and recover what a run's weights need in order to be evaluated correctly.
namespace lockstep {

// Returns an export's metadata: the settings that shape the model and its input, and its classes.
Metadata provenance_of(const Config& config, const Task& task);

// Returns the file that --init_checkpoint means: the weights, or the index of their shards.
fs::path weights_file_at(const fs::path& path);

// Throws bad input if `weights` were trained with a --lora_alpha that the model's adapters do not have.
void refuse_other_alpha(const Signature& model, const fs::path& weights);

// A Provenance describes the run that made some weights.
struct Provenance {
  std::map<std::string, std::string> settings;  // These are to_texts() of the run, if it is known.
  std::int64_t classes = 0;
  std::vector<std::string> class_names;
  bool multi_label = false;
  fs::path assets;  // The assets were exported to this folder.

  // Returns the provenance of a checkpoint's or an export's weights file, which need not exist yet.
  static Provenance of(const fs::path& weights);
  // Gives every rank the provenance of rank 0, except `assets`. Collective.
  void share(Communicator& host);

  // Takes the settings that an evaluation depends on, unless the user has given them.
  void apply_to(Configuration& configuration) const;
  // Throws bad input if the task numbers its classes, words or tags in another way.
  void check(const Task& task) const;
};

}  // namespace lockstep
