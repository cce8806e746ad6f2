#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "base/heartbeat.h"

namespace lockstep {

enum class DataType : std::uint8_t { kByte, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr std::size_t size_of(DataType type) {
  return std::array<std::size_t, 6>{1, 8, 2, 2, 4, 8}[static_cast<int>(type)];
}

// A buffer lies in the back end's kind of memory: the host's for MPI, and the GPU's for NCCL.
struct Buffer {
  void* data;
  std::size_t count;
  DataType type;

  std::size_t bytes() const { return count * size_of(type); }
};

// A stream is the cudaStream_t that produces and consumes a buffer. Host back ends take none.
using Stream = void*;

struct Deadline {
  Seconds timeout;  // A wait fails when `heartbeat` has been silent for this long.
  Heartbeat& heartbeat;
};

struct Collective {
  enum class Kind : std::uint8_t { kAllReduce, kBroadcast, kAllGather, kReduceScatter, kAllToAll };
  Kind kind;
  Buffer buffer;
  int root = 0;
  void* received = nullptr;  // Only kAllToAll has a second buffer.
};

// A ticket stands for a collective that has been started. Tickets count up, and the default one is complete.
using Ticket = std::uint64_t;

// A communicator runs collectives over a group of ranks, in place. Each call only starts its work.
// Collectives run in the order of the calls, which must be the same on every rank and come from one thread. A
// buffer belongs to the back end until its ticket has been waited for. After a failure the communicator is
// unusable.
class Communicator {
 public:
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  Deadline deadline() const { return deadline_; }
  bool failed() const { return failed_; }
  virtual std::string_view name() const = 0;
  // Returns whether all ranks exchange data through one host's memory.
  virtual bool all_share_memory() const { return false; }

  // Returns uninitialised memory that this back end reduces best, aligned for any vector instruction. A
  // collective's buffer must come from here on all ranks or on none, and then lie at the same place of the
  // same allocation.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;

  // Sums the ranks' buffers. Every rank gets the same bits.
  Ticket all_reduce(Buffer buffer, Stream stream = nullptr);
  Ticket broadcast(Buffer buffer, int root, Stream stream = nullptr);
  // Gathers all parts of `buffer`, which has one equal part per rank. The caller fills its part first.
  Ticket all_gather(Buffer buffer, Stream stream = nullptr);
  // Sums part i of `buffer`, which has one equal part per rank, onto rank i. Other parts become undefined.
  Ticket reduce_scatter(Buffer buffer, Stream stream = nullptr);
  // Part i of `buffer` goes to rank i, and part i of `received`, which is as long, comes from rank i. It is
  // the one collective that is not in place, and so needs at least two ranks.
  Ticket all_to_all(Buffer buffer, void* received, Stream stream = nullptr);

  // Makes the results of the ticket's collective and of all earlier ones visible: to the host, or, without
  // blocking the host, to later work on `stream`. Later collectives may still be running. One stream consumes
  // all results.
  virtual void wait_for(Ticket ticket, Stream stream) = 0;
  void wait(Stream stream = nullptr) { wait_for(started_, stream); }

  // Returns a communicator over the ranks that pass the same colour, in their present order. All ranks call
  // this together, with no collective in flight.
  virtual std::unique_ptr<Communicator> split(int colour) = 0;

  // Blocks the host until `done`, watching the deadline and the back end's errors. This is how to wait for
  // a device whose work may include a collective.
  void block_until(const std::function<bool()>& done);

  // Registers `flag`, a bool in host memory that the device reads, and sets it before any abort. A device
  // goes on with its queued work after an abort, on whatever the collectives have left. Work that finds the
  // flag false follows only collectives that have succeeded, unless a peer has aborted.
  void flag_abort_in(const std::shared_ptr<void>& flag);
  // Returns the flag that flag_abort_in() has registered, or null.
  const bool* abort_flag() const { return abort_flag_.get(); }
  // Aborts the communicator, once. With an abort flag, any thread may call this.
  void give_up();
  // With `defers`, a failure only sets the abort flag, and the abort follows once `defers` is false. This
  // protects a peer that may still save: an abort ends its collectives with garbage, but leaves its flag
  // unset.
  void defer_abort(bool defers);

  // Ends the communicator in good order, on all ranks together. The destructor talks to no peer.
  virtual void close() {}

 protected:
  Communicator(int rank, int size, Deadline deadline) : rank_(rank), size_(size), deadline_(deadline) {}

  // The back end is never asked to start a collective of a single rank, or of an empty buffer.
  virtual void start(const Collective& collective, Ticket ticket, Stream stream) = 0;
  // Throws if the back end has failed in the background.
  virtual void check_health() {}
  // Stops the back end from touching buffers and peers.
  virtual void abort() = 0;

  Heartbeat& heartbeat() const { return deadline_.heartbeat; }

 private:
  Ticket begin(std::string_view name, const Collective& collective, Stream stream);
  void mark_failed();
  void guarded(const std::function<void()>& action);

  int rank_;
  int size_;
  Deadline deadline_;
  Ticket started_ = 0;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> aborted_ = false;
  bool defers_abort_ = false;
  std::shared_ptr<bool> abort_flag_;
};

std::shared_ptr<void> allocate_on_host(std::size_t bytes);

// This communicator has one rank, so its collectives leave their buffers as they are, wherever those lie.
class SoloCommunicator : public Communicator {
 public:
  explicit SoloCommunicator(Deadline deadline) : Communicator(0, 1, deadline) {}

  std::string_view name() const override { return "one rank"; }
  std::shared_ptr<void> allocate(std::size_t bytes) override { return allocate_on_host(bytes); }
  void wait_for(Ticket /*ticket*/, Stream /*stream*/) override {}
  std::unique_ptr<Communicator> split(int /*colour*/) override {
    return std::make_unique<SoloCommunicator>(deadline());
  }

 private:
  void start(const Collective& /*collective*/, Ticket /*ticket*/, Stream /*stream*/) override {}
  void abort() override {}
};

}  // namespace lockstep
