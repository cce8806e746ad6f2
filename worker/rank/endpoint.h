#pragma once

#include <atomic>
#include <stop_token>

#include "collectives/communicator.h"
#include "proto/job.h"
#include "proto/run_folder.h"
#include "worker/rank/activity.h"
#include "worker/rank/requests.h"

namespace lockstep {

struct EndpointSettings {
  std::string network_interface;
  int base_port = 0;  // 0 is the usual one, or any that is free
};

// A rank's address, where people and the other ranks' watchdogs can ask it things, outside MPI and NCCL.
class Endpoint {
 public:
  // Collective. Every rank is serving when it returns.
  Endpoint(const EndpointSettings& settings, Communicator& host, int local_rank, const std::string& device,
           Activity& activity, Requests& requests);
  ~Endpoint() { closing_.request_stop(); }

  const JobHandle& job() const { return job_; }
  // Writes cluster.json and the token.
  void publish(const RunFolder& folder) const;

  // A rank that ends the job says so first, so that the others don't go on to report it as lost.
  void announce_failure() const;
  bool failure_announced() const { return failure_announced_; }

 private:
  int bind(const EndpointSettings& settings, const std::string& address, int local_rank);
  http::Response serve(const http::Request& request);
  http::Response profile(const http::Request& request);

  int rank_;
  Activity& activity_;
  Requests& requests_;
  JobHandle job_;
  std::atomic<bool> failure_announced_{false};
  std::atomic<bool> profiling_{false};
  std::stop_source closing_;
  http::Server server_;  // last, so that its threads end first
};

}  // namespace lockstep
