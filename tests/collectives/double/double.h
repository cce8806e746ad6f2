#pragma once

#include <atomic>
#include <string>

#include "nccl.h"

// A stand-in for NCCL and CUDA streams that takes every liberty their contracts allow. A stream runs only
// as far as a query needs it to, so a missing event gives wrong data. Every NCCL call is in progress for a
// few polls, reaches its stream only then, and makes other calls invalid meanwhile. Data moves over MPI.
namespace nccl_double {

struct Script {
  bool calls_stay_in_progress = false;
  bool kernels_hang = false;
  bool abort_hangs = false;
  ncclResult_t background_error = ncclSuccess;

  std::string ending;  // "finalize destroy ", as it was called
  std::atomic<int> aborts = 0;
};

Script& script();
void reset();

}  // namespace nccl_double
