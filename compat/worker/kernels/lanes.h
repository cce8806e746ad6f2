#pragma once

#include_next "worker/kernels/lanes.h"

namespace lockstep::lanes {

using Epilogue = Pooling;

}  // namespace lockstep::lanes
