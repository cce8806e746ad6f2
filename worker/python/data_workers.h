#pragma once

#include <deque>
#include <future>

#include "base/heartbeat.h"
#include "loader/python/processes.h"
#include "worker/core/tensors.h"

namespace lockstep {

// DataWorkers pass a script's requests to its data processes ahead of time, and give the replies back in
// order. A reply is bytes, which python/lockstep/_trees.py writes and reads.
class DataWorkers {
 public:
  DataWorkers(const DataProcesses::Options& options, Heartbeat& heartbeat)
      : heartbeat_(heartbeat), processes_(options) {}
  ~DataWorkers() { processes_.kill(); }

  void submit(const std::string& json);
  // Waits for the oldest request's reply. Throws if its process has raised, hung or died.
  at::Tensor take();

 private:
  Heartbeat& heartbeat_;
  DataProcesses processes_;
  std::deque<std::future<at::Tensor>> replies_;  // These end before the processes that they ask.
};

}  // namespace lockstep
