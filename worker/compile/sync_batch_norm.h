#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

constexpr std::string_view kSyncBatchNorm = "lockstep::sync_batch_norm";

// The pass: every BatchNorm that takes batch statistics takes them over all ranks.
Graph with_sync_batch_norm(Graph graph);

// The operator. It issues one collective in forward and one in backward, also for an empty batch.
Operator sync_batch_norm(SumOverRanks sum);

}  // namespace lockstep
