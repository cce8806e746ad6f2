#pragma once

#include "loader/formats/formats.h"
#include "worker/context.h"

namespace lockstep {

// The split that the configuration names: generated, downloaded, or in datadir.
StoredData open_source(const Context& context, Split split, TargetUse use);

}  // namespace lockstep
