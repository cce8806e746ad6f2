#pragma once

#include <nlohmann/json_fwd.hpp>
#include <sys/types.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <span>

#include "base/files.h"
#include "base/time.h"

namespace lockstep {

// DataProcesses runs one rank's Python processes: a supervisor, which calls the user's function, and the
// workers that it then forks. Each worker has a socket for a line of JSON each way, and anonymous shared
// memory for the tensors. python/lockstep/_serve.py is the other side.
class DataProcesses {
 public:
  struct Options {
    std::string python;
    std::string source;  // file.py:function
    int workers;
    Seconds sample_timeout;  // the limit for fetching one sample or collating a batch
    Seconds other_timeout;   // the limit for starting and for metrics
    // A rank that runs Python forks the supervisor itself, in place of `python` and `source`. This function
    // gets each worker's three descriptors, and returns the pid of a new process group's leader.
    std::function<pid_t(const std::vector<int>& descriptors)> fork;
  };

  // A Writer passes bytes to its argument, a piece at a time.
  using Writer = std::function<void(const std::function<void(std::string_view)>&)>;
  // A Payload has the bytes that travel with a request and its reply, through shared memory.
  struct Payload {
    Writer given;
    // `wanted` takes the reply, and returns the places that the reply's bytes are copied to.
    std::function<std::vector<std::span<std::byte>>(const nlohmann::json& reply)> wanted;
    std::function<void()> while_waiting;
  };

  // The processes die with this object, or with the thread that made it.
  explicit DataProcesses(Options options);
  DataProcesses(const DataProcesses&) = delete;
  DataProcesses& operator=(const DataProcesses&) = delete;
  ~DataProcesses();

  // Returns the next free worker's reply, or throws if it raises, hangs or dies. Any thread may call this.
  nlohmann::json ask(const nlohmann::json& request, const Payload& payload = {});
  // Kills the processes, so that each call of ask() throws.
  void kill() const;

 private:
  struct Worker {
    Descriptor socket;
    Descriptor memory;
    Descriptor stack;         // Python's faulthandler writes here when the worker crashes or hangs.
    std::exception_ptr loss;  // Once the worker is lost, each request to it throws this error.
  };

  void spawn(const std::vector<int>& inherited);
  nlohmann::json exchange(Worker& worker, const nlohmann::json& request, const Payload& payload) const;
  nlohmann::json await_reply(const Worker& worker, const Payload& payload) const;
  std::string end_of_supervisor() const;

  Options options_;
  pid_t supervisor_ = 0;  // The supervisor's pid is also the id of the process group.
  std::vector<Worker> workers_;
  std::mutex mutex_;
  std::condition_variable freed_;
  std::deque<Worker*> free_;
};

}  // namespace lockstep
