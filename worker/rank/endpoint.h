#pragma once

#include <atomic>
#include <optional>
#include <stop_token>

#include "collectives/communicator.h"
#include "job/handle.h"
#include "job/run_folder.h"
#include "worker/rank/activity.h"
#include "worker/rank/requests.h"

namespace lockstep {

struct EndpointSettings {
  std::string network_interface;
  int base_port = 0;  // 0 selects the default port, or any free one if that is taken.
};

// A rank's HTTP server, where users and the other ranks' watchdogs can query it without MPI or NCCL.
class Endpoint {
 public:
  // The constructor is collective. Every rank is serving when it returns.
  Endpoint(const EndpointSettings& settings, Communicator& host, int local_rank, const std::string& device,
           Activity& activity, Requests& requests);
  ~Endpoint() { closing_.request_stop(); }

  const JobHandle& job() const { return job_; }
  // Writes cluster.json and the token.
  void publish(const RunFolder& folder) const;

  // A rank that ends the job announces that first, so that the others don't report it as lost. `saver` names
  // a rank that saves a checkpoint before they all exit.
  void announce_failure(std::optional<int> saver = {}) const;
  bool failure_announced() const { return failure_announced_; }
  std::optional<int> saver() const { return saver_; }
  // Returns the signal that killed `rank`, if its guard has reported one.
  std::optional<int> fatal_signal(int rank) const;
  Rescue& rescue() const { return requests_.rescue(); }

 private:
  int bind(const EndpointSettings& settings, const std::string& address, int local_rank);
  http::Response serve(const http::Request& request);
  http::Response profile(const http::Request& request);
  http::Response resize(const http::Request& request);

  int rank_;
  Activity& activity_;
  Requests& requests_;
  JobHandle job_;
  std::atomic<bool> failure_announced_{false};
  std::atomic<std::optional<int>> saver_;
  std::atomic<int> killed_rank_{-1};
  std::atomic<int> fatal_signal_{0};
  std::atomic<bool> profiling_{false};
  std::stop_source closing_;
  http::Server server_;  // The server is declared last, so that its threads end first.
};

}  // namespace lockstep
