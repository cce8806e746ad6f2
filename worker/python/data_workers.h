#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

#include "base/heartbeat.h"
#include "loader/python/processes.h"
#include "worker/core/tensors.h"

namespace lockstep {

// DataWorkers pass a script's requests to its data processes ahead of time, and give the replies back in
// order. A lone process also gets its requests in order. A reply is bytes, which python/lockstep/_trees.py
// writes and reads.
class DataWorkers {
 public:
  DataWorkers(const DataProcesses::Options& options, Heartbeat& heartbeat);
  ~DataWorkers() { processes_.kill(); }

  void submit(const std::string& json);
  // Waits up to `patience` for the oldest request's reply, and returns whether take() would return at once.
  bool has_reply(Seconds patience) const;
  // Waits for the oldest request's reply. Throws if its process has raised, hung or died.
  at::Tensor take();

 private:
  at::Tensor ask(const std::string& json);
  void pass_requests_on(const std::stop_token& stop);

  Heartbeat& heartbeat_;
  DataProcesses processes_;
  std::mutex mutex_;
  std::condition_variable_any submitted_;
  std::deque<std::packaged_task<at::Tensor()>> requests_;
  std::deque<std::future<at::Tensor>> replies_;
  std::vector<std::jthread> threads_;  // Each process has a thread, which ends before all of the above.
};

}  // namespace lockstep
