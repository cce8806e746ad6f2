#pragma once

#include "base/safetensors.h"
#include "worker/checkpoint/store.h"
#include "worker/core/tensors.h"

namespace lockstep {

// Writes a safetensors file, in PyTorch's logical layout whatever the tensors' strides and device.
void write_tensors(NamedTensors tensors, const ByteSink& sink, const Metadata& metadata = {});
// Returns a safetensors header, and sorts `tensors` into the order in which their bytes must follow it.
std::string arrange_for_file(NamedTensors& tensors, const Metadata& metadata);
// Writes a safetensors file from arrays that were read from other files.
void write_arrays(const Arrays& arrays, const ByteSink& sink, const Metadata& metadata);

struct Match {
  bool exactly = true;  // If this is false, missing and unexpected tensors are allowed.
  // Names that match these patterns are skipped, in the file and in the targets. Each pattern needs a match.
  std::vector<std::string> excluded;
  std::string_view remedy;
};

// Returns the arrays of a safetensors file. Throws bad input that names `source`.
Arrays arrays_in(const SharedBytes& file, std::string_view source);

// Strips the name prefixes of DistributedDataParallel and torch.compile, unless a target has them too.
Arrays without_wrappers(const Arrays& arrays, std::string_view source, const NamedTensors& targets);

// Copies `arrays` into `targets`, converting their type. One name of a tied tensor
// is enough. Throws bad input that names `source` and lists what is missing, extra or of another shape.
// The arrays for targets on the meta device are returned instead, each under its target's first name.
Arrays load_tensors(const Arrays& arrays, std::string_view source, const NamedTensors& targets,
                    const Match& match);

}  // namespace lockstep
