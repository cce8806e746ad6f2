#pragma once

#include <set>

#include "base/files.h"
#include "base/safetensors.h"
#include "worker/core/assets.h"
#include "worker/core/tensors.h"

// What a run leaves for use elsewhere: export/latest and export/best.
namespace lockstep {

struct TensorFile {
  std::string name;
  NamedTensors tensors;
  std::set<std::string> stored_as_float;  // names of integer tensors that PyTorch keeps in float32
  Metadata metadata;
};

struct Export {
  std::vector<TensorFile> files;
  std::vector<std::string> class_names;
  Assets assets;
  Metadata metadata;  // of each file

  void write(const fs::path& folder) const;
};

// All of an export but the weights.
void copy_assets(const fs::path& from, const fs::path& to);

}  // namespace lockstep
