#pragma once

#include "base/pulse.h"
#include_next "collectives/communicator.h"
