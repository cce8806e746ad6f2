#pragma once

#include_next "worker/graph/graph.h"

namespace lockstep {

using Port = IoSpec;

}  // namespace lockstep
