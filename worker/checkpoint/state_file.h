#pragma once

#include "worker/core/stateful.h"

// The state file is a safetensors file. It has each object's tensors as "<object>/<tensor>", and its JSON in
// the metadata, as "state.<object>".
namespace lockstep {

// Returns the file's bytes, which are empty if there are no objects.
std::string state_file_of(const Statefuls& objects);

// Throws bad input unless the file has the state of exactly these objects.
void load_state_file(std::string_view bytes, const Statefuls& objects);

}  // namespace lockstep
