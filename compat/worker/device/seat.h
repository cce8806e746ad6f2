#pragma once

#include "worker/rank/resources.h"

namespace lockstep {

using Seat = RankResources;

}  // namespace lockstep
