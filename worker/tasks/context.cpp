#include "worker/tasks/context.h"

#include "base/names.h"
#include "worker/tasks/settings.h"

namespace lockstep {

const Registry::ModeEntry& Context::mode() const {
  return find_named(registry.modes, "mode", config.trainer().mode());
}

Context::operator LearnerSetup() const {
  return {rank(), replica_settings(*this), reducer_settings(*this), optimizer_settings(*this)};
}

}  // namespace lockstep
