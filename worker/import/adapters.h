#pragma once

#include "worker/graph/graph.h"

// What the members of an array may vary in a peft model's LoRA layers. Both throw bad input for other models.
namespace lockstep {

// `alphas` has one value, or one for each member.
void set_lora_alphas(Model& model, const std::vector<double>& alphas);

// Makes each lora_A follow the seed, by peft's default distribution.
void redraw_adapters(Model& model);

}  // namespace lockstep
