#pragma once

#include "worker/checkpoint/tensor_files.h"
#include "worker/graph/graph.h"

// Weights as Hugging Face's libraries save them, for --init_checkpoint.
namespace lockstep {

// Of a safetensors file with its frozen weights, or of all the shards that a .json index names.
Arrays read_weights(const fs::path& path);

// Gives `stored` the names that from_pretrained would. What already has a name of `wanted`, or fits none,
// stays.
Arrays renamed_for(const NamedTensors& wanted, const CheckpointNames& names, Arrays stored);

}  // namespace lockstep
