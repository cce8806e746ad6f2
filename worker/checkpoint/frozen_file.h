#pragma once

#include "worker/checkpoint/tensor_files.h"

// With save_frozen=false, a run's frozen weights are in one file in its folder. Each model file that leaves
// them out names that file under this metadata key.
namespace lockstep {

constexpr const char* kFrozenKey = "lockstep.frozen";

// Writes the frozen weights, unless they match the `known` file. The file's name includes its checksum, so
// earlier checkpoints keep their file if the frozen weights change.
Manifest::File write_frozen_file(const fs::path& run_folder, const NamedTensors& tensors,
                                 const Manifest::File& known);

// Holds a model file's tensors, together with the frozen ones that it leaves out.
struct WholeWeights {
  Arrays arrays;
  Metadata metadata;

  // Looks for the frozen file beside `file`, and then in its run's folder.
  static WholeWeights of(const fs::path& file);
  static WholeWeights of(const Checkpoint& checkpoint, const std::string& name);

  void write(const ByteSink& sink) const { write_arrays(arrays, sink, metadata); }
  void write(const fs::path& file) const;
};

}  // namespace lockstep
