#pragma once

#include "base/safetensors.h"
#include "proto/layers.h"
#include "worker/step/task.h"

// What a run's weights need beside them to be evaluated rightly, and finding it again.
namespace lockstep {

// For an export's metadata: the settings that shape the model and its input, and its classes.
Metadata provenance_of(const Config& config, const Task& task);

// The file that --init_checkpoint means: the weights, or the index of their shards.
fs::path weights_file_at(const fs::path& path);

// Throws bad input if `weights` were trained with a --lora_alpha that the model's adapters do not have.
void refuse_other_alpha(const Signature& model, const fs::path& weights);

// The run that made some weights.
struct Provenance {
  std::map<std::string, std::string> settings;  // as to_texts() gives them; none if no run is known
  std::int64_t classes = 0;
  std::vector<std::string> class_names;
  bool multi_label = false;
  fs::path assets;  // the folder that they were exported to

  // Of a checkpoint's or an export's weights file, which need not exist yet.
  static Provenance of(const fs::path& weights);
  // Collective: every rank gets rank 0's, but for `assets`.
  void share(Communicator& host);

  // Takes the settings that an evaluation depends on, unless the user has given them.
  void apply_to(Configuration& configuration) const;
  // Throws bad input if the task numbers its classes, words or tags in another way.
  void check(const Task& task) const;
};

}  // namespace lockstep
