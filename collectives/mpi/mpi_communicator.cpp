#include <mpi.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "base/alarm.h"
#include "base/error.h"
#include "collectives/mpi/world.h"

namespace lockstep {
namespace {

// Pieces stay in cache, keep counts within MPI's int, and show progress on a slow link.
constexpr std::size_t kPieceBytes = std::size_t{1} << 20;
constexpr std::chrono::microseconds kBackgroundPause{500};

MPI_Datatype mpi_type(DataType type) {
  switch (type) {
    case DataType::kByte: return MPI_UINT8_T;
    case DataType::kInt64: return MPI_INT64_T;
    case DataType::kFloat32: return MPI_FLOAT;
    case DataType::kFloat64: break;
  }
  return MPI_DOUBLE;
}

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(ExitCode::kRankLost, fmt::format("MPI failed: {}", text.data()));
}

// Uses only non-blocking calls, since a blocked one can neither time out nor give up its core. They advance
// only inside MPI, so a thread nudges them while the caller computes; a caller that waits drives them itself.
class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(int rank, int size, Deadline deadline)
      : Communicator(rank, size, deadline), thread_([this](const std::stop_token& stop) { nudge(stop); }) {}

  std::string_view name() const override { return "MPI"; }
  std::shared_ptr<void> allocate(std::size_t bytes) override { return allocate_on_host(bytes); }

  void wait(Stream /*stream*/) override {
    block_until([this] {
      const std::scoped_lock lock(mutex_);
      if (error_) std::rethrow_exception(error_);
      return advance();
    });
  }

 private:
  void start(const Collective& collective, Stream /*stream*/) override {
    const std::scoped_lock lock(mutex_);
    const Buffer& whole = collective.buffer;
    // The parts of an all-gather are strided, so it can't be cut this way.
    const std::size_t step =
        collective.kind == Collective::Kind::kAllGather ? whole.count : kPieceBytes / size_of(whole.type);
    for (std::size_t at = 0; at < whole.count; at += step) {
      const Buffer piece{static_cast<std::byte*>(whole.data) + (at * size_of(whole.type)),
                         std::min(step, whole.count - at), whole.type};
      queue_.push_back({collective.kind, piece, collective.root});
    }
    queued_.notify_one();
  }

  void abort() override {
    const std::scoped_lock lock(mutex_);
    queue_.clear();  // MPI can't cancel a collective, but one that is never tested again stands still
  }

  // Returns whether the queue is empty. Needs the lock.
  bool advance() {
    while (!queue_.empty()) {
      if (request_ == MPI_REQUEST_NULL) issue(queue_.front());
      int done = 0;
      check(MPI_Test(&request_, &done, MPI_STATUS_IGNORE));
      if (done == 0) return false;
      queue_.pop_front();
      pulse().beat();
    }
    return true;
  }

  void issue(const Collective& piece) {
    const auto [data, count, type] = piece.buffer;
    switch (piece.kind) {
      case Collective::Kind::kAllReduce:
        return check(MPI_Iallreduce(MPI_IN_PLACE, data, static_cast<int>(count), mpi_type(type), MPI_SUM,
                                    MPI_COMM_WORLD, &request_));
      case Collective::Kind::kBroadcast:
        return check(
            MPI_Ibcast(data, static_cast<int>(count), mpi_type(type), piece.root, MPI_COMM_WORLD, &request_));
      case Collective::Kind::kAllGather:
        return check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, data,
                                    static_cast<int>(count / size()), mpi_type(type), MPI_COMM_WORLD,
                                    &request_));
    }
  }

  void nudge(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (queued_.wait(lock, stop, [this] { return !queue_.empty(); }) && !stop.stop_requested()) {
      try {
        advance();
      } catch (...) {
        error_ = std::current_exception();
        return;
      }
      lock.unlock();
      std::this_thread::sleep_for(kBackgroundPause);
      lock.lock();
    }
  }

  std::mutex mutex_;  // also serialises the calls into MPI
  std::condition_variable_any queued_;
  std::deque<Collective> queue_;
  MPI_Request request_ = MPI_REQUEST_NULL;  // the front of the queue
  std::exception_ptr error_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Communicator> World::connect(Deadline deadline) const {
  return std::make_unique<MpiCommunicator>(rank_, size_, deadline);
}

}  // namespace lockstep
