#pragma once

#include <set>

#include "base/files.h"
#include "base/safetensors.h"
#include "worker/core/assets.h"
#include "worker/core/tensors.h"

// An export is what a run leaves for use elsewhere, in export/latest and export/best.
namespace lockstep {

struct TensorFile {
  std::string name;
  NamedTensors tensors;
  std::set<std::string> stored_as_float;  // PyTorch keeps these integer tensors in float32.
  Metadata metadata;
};

struct Export {
  std::vector<TensorFile> files;
  std::vector<std::string> class_names;
  Assets assets;
  Metadata metadata;  // Every file gets this metadata.

  void write(const fs::path& folder) const;
};

// Copies all files of an export except the weights.
void copy_assets(const fs::path& from, const fs::path& to);

}  // namespace lockstep
