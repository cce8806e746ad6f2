#pragma once

#include "worker/compile/vmap/call.h"

namespace lockstep {

using FusedCall = VmapCall;

}  // namespace lockstep
