#pragma once

#include "worker/train/agreement.h"
#include_next "worker/train/run.h"

namespace lockstep {

inline void refuse_dissent(Communicator& host, const std::string& own) { check_same_on_all_ranks(host, own); }

}  // namespace lockstep
