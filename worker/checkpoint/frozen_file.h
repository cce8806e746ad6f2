#pragma once

#include "worker/checkpoint/tensor_files.h"

// With save_frozen=false, a run's frozen weights lie in one file of its folder. The metadata of each model
// file that leaves them out names it.
namespace lockstep {

constexpr const char* kFrozenKey = "lockstep.frozen";

// Its name has its checksum, so earlier checkpoints keep theirs if the frozen weights change. It is not
// written again if it is `known` to be there.
Manifest::File write_frozen_file(const fs::path& run_folder, const NamedTensors& tensors,
                                 const Manifest::File& known);

// A model file's tensors, with the frozen ones that it leaves out.
struct WholeWeights {
  Arrays arrays;
  Metadata metadata;

  // The frozen file lies beside it, or in the folder of its run.
  static WholeWeights of(const fs::path& file);
  static WholeWeights of(const Checkpoint& checkpoint, const std::string& name);

  void write(const ByteSink& sink) const { write_arrays(arrays, sink, metadata); }
  void write(const fs::path& file) const;
};

}  // namespace lockstep
