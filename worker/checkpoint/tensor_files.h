#pragma once

#include "worker/checkpoint/store.h"
#include "worker/tensors.h"

namespace lockstep {

// Host tensors as a safetensors file, in PyTorch's logical layout whatever their strides.
void write_tensors(NamedTensors tensors, const ByteSink& sink);

enum class Match : std::uint8_t { kExactly, kWhatIsThere };

// Copies the tensors of a safetensors file into `targets`, converting their type. Throws bad input that
// names `source` and lists what is missing, extra or of another shape.
void load_tensors(std::string_view file, std::string_view source, const NamedTensors& targets, Match match);

}  // namespace lockstep
