#pragma once

#include "worker/compile/vmap/vmap.h"
#include "worker/fusion/call.h"

namespace lockstep {

using Fusion = Vmap;

}  // namespace lockstep
