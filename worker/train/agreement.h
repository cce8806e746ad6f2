#pragma once

#include <string>

#include "collectives/communicator.h"

namespace lockstep {

// Throws on all ranks, naming the first line that differs, unless each has the same text.
void check_same_on_all_ranks(Communicator& host, const std::string& local);

}  // namespace lockstep
