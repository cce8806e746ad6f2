#pragma once

#include "base/safetensors.h"
#include "worker/checkpoint/store.h"
#include "worker/core/tensors.h"

namespace lockstep {

// Host tensors as a safetensors file, in PyTorch's logical layout whatever their strides.
void write_tensors(NamedTensors tensors, const ByteSink& sink, const Metadata& metadata = {});

struct Match {
  bool exactly = true;  // otherwise takes what is there
  // Patterns of names to pass over, in the file and in the targets. Each must match one.
  std::vector<std::string> excluded;
  std::string_view remedy;
};

using Arrays = std::map<std::string, Array>;

// Those of a safetensors file. Throws bad input that names `source`.
Arrays arrays_in(const SharedBytes& file, std::string_view source);

// Without the prefixes of DistributedDataParallel and torch.compile, unless a target has them too.
Arrays without_wrappers(const Arrays& arrays, std::string_view source, const NamedTensors& targets);

// Copies `arrays` into `targets`, converting their type. One name of a tied tensor
// is enough. Throws bad input that names `source` and lists what is missing, extra or of another shape.
void load_tensors(const Arrays& arrays, std::string_view source, const NamedTensors& targets,
                  const Match& match);

}  // namespace lockstep
