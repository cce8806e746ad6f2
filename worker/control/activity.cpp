#include "worker/control/activity.h"

namespace lockstep {

void Activity::enter(Phase phase) {
  pulse_.beat();
  phase_ = phase;
}

}  // namespace lockstep
