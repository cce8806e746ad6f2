#pragma once

#include_next "proto/layers.h"
#include "worker/trainer/trainer.h"

namespace lockstep {

inline Configuration resolve_layers(const Layer& assignments) {
  return resolve_layers(assignments, built_ins().choices());
}

}  // namespace lockstep
