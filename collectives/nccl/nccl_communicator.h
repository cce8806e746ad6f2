#pragma once

#include <memory>

#include "collectives/communicator.h"

namespace lockstep {

// Joins the current GPU of every rank of `host`, which carries NCCL's rendezvous and must outlive the result.
std::unique_ptr<Communicator> connect_nccl(Communicator& host, Deadline deadline);

}  // namespace lockstep
