#pragma once

#include "worker/modes/continuous_finetuning.h"

namespace lockstep {

using FineTuner = ContinuousFinetuning;

}  // namespace lockstep
