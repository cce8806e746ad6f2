#pragma once

#include "base/heartbeat.h"

namespace lockstep {

using Pulse = Heartbeat;

}  // namespace lockstep
