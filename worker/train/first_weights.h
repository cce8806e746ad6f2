#pragma once

#include "worker/checkpoint/tensor_files.h"
#include "worker/graph/graph.h"

// These functions read weights for --init_checkpoint, as Hugging Face's libraries save them.
namespace lockstep {

// Reads a safetensors file with its frozen weights, or all the shards that a .json index names.
Arrays read_weights(const fs::path& path);

// Renames `stored` as from_pretrained would. An array keeps a name that is in `wanted`, or that fits none.
Arrays renamed_for(const NamedTensors& wanted, const CheckpointNames& names, Arrays stored);

}  // namespace lockstep
