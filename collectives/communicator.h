#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "base/heartbeat.h"

namespace lockstep {

enum class DataType : std::uint8_t { kByte, kInt64, kFloat32, kFloat64 };

constexpr std::size_t size_of(DataType type) {
  return type == DataType::kByte ? 1 : type == DataType::kFloat32 ? 4 : 8;
}

// Memory of the back end's kind: the host's for MPI, the GPU's for NCCL.
struct Buffer {
  void* data;
  std::size_t count;
  DataType type;

  std::size_t bytes() const { return count * size_of(type); }
};

// The cudaStream_t that produces and consumes a buffer. Host back ends take none.
using Stream = void*;

struct Deadline {
  Seconds timeout;  // a wait fails when `heartbeat` has been silent for this long
  Heartbeat& heartbeat;
};

struct Collective {
  enum class Kind : std::uint8_t { kAllReduce, kBroadcast, kAllGather, kReduceScatter, kAllToAll };
  Kind kind;
  Buffer buffer;
  int root = 0;
  void* received = nullptr;  // for kAllToAll
};

// Collectives over all ranks, in place. Each only starts its work; they run in the order of the calls,
// which must be the same on every rank and come from one thread. A buffer is the back end's until wait().
// After a failure the communicator is unusable.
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
  // Whether all ranks exchange through one host's memory.
  virtual bool all_share_memory() const { return false; }

  // Uninitialised memory that this back end reduces best, aligned for any vector instruction. A collective's
  // buffer must come from here on all ranks or on none, and then lie at the same place of the same
  // allocation.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;

  // Sums. Every rank gets the same bits.
  void all_reduce(Buffer buffer, Stream stream = nullptr);
  void broadcast(Buffer buffer, int root, Stream stream = nullptr);
  // `buffer` has one equal part per rank, of which the caller has filled its own.
  void all_gather(Buffer buffer, Stream stream = nullptr);
  // `buffer` has one equal part per rank. The caller's own gets the sum, and the others hold anything.
  void reduce_scatter(Buffer buffer, Stream stream = nullptr);
  // Part i of `buffer` goes to rank i, and part i of `received`, which is as long, comes from rank i. It is
  // the one collective that is not in place, and so needs at least two ranks.
  void all_to_all(Buffer buffer, void* received, Stream stream = nullptr);

  // Makes all results so far visible: to the host, or, without blocking it, to later work on `stream`.
  virtual void wait(Stream stream) = 0;
  void wait() { wait(nullptr); }

  // Blocks the host until `done`, watching the deadline and the back end's errors. This is how to wait for
  // a device whose work may include a collective.
  void block_until(const std::function<bool()>& done);

  // A device goes on with its queued work after an abort, on whatever the collectives have left. `flag`, a
  // bool in host memory that the device reads, becomes true before that. So work that finds it false follows
  // only collectives that have succeeded, unless a peer has aborted.
  void flag_abort_in(const std::shared_ptr<void>& flag);
  // Null if there is none.
  const bool* abort_flag() const { return abort_flag_.get(); }
  // Aborts, once. With an abort flag, any thread may call it.
  void give_up();
  // An abort also ends the peers' collectives, with garbage, and their flags don't know. So while a peer may
  // still save, a failure only sets the flag. Once this is off again, a communicator that has failed aborts.
  void defer_abort(bool defers);

  // The orderly end, on all ranks together. Destruction alone talks to no peer.
  virtual void close() {}

 protected:
  Communicator(int rank, int size, Deadline deadline) : rank_(rank), size_(size), deadline_(deadline) {}

  // Never called for a single rank or an empty buffer.
  virtual void start(const Collective& collective, Stream stream) = 0;
  // Throws if the back end has failed in the background.
  virtual void check_health() {}
  // Stops touching buffers and peers.
  virtual void abort() = 0;

  Heartbeat& heartbeat() const { return deadline_.heartbeat; }

 private:
  void begin(std::string_view name, const Collective& collective, Stream stream);
  void mark_failed();
  void guarded(const std::function<void()>& action);

  int rank_;
  int size_;
  Deadline deadline_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> aborted_ = false;
  bool defers_abort_ = false;
  std::shared_ptr<bool> abort_flag_;
};

std::shared_ptr<void> allocate_on_host(std::size_t bytes);

}  // namespace lockstep
