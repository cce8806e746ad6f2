#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// Returns whether an imported language model's logits for a token change with the tokens after it. The model
// runs on the CPU, with the archive's weights, on two rows of `length` ids below `ids`.
bool sees_later_tokens(const Model& model, std::int64_t length, std::int64_t ids);

}  // namespace lockstep
