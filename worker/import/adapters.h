#pragma once

#include "worker/graph/graph.h"

// These functions let an array's members vary a peft model's LoRA layers. Other models are bad input.
namespace lockstep {

// `alphas` has one value, or one for each member.
void set_lora_alphas(Model& model, const std::vector<double>& alphas);

// Reinitialises each lora_A from the seed, with peft's default distribution.
void redraw_adapters(Model& model);

}  // namespace lockstep
