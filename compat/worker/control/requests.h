#pragma once

#include "worker/rank/requests.h"

namespace lockstep {

using Wishes = ControlFlags;

}  // namespace lockstep
