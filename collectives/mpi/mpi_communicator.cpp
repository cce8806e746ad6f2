#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "collectives/mpi/host_window.h"
#include "collectives/mpi/shared_region.h"
#include "collectives/mpi/stages.h"
#include "collectives/mpi/world.h"

namespace lockstep {
namespace {

constexpr std::chrono::microseconds kBackgroundPause{500};
// Less than this passes through the window's staging buffers, and is not worth a descriptor.
constexpr std::size_t kLeastRegionBytes = std::size_t{64} << 10;

// Works through a queue of stages. A caller that waits drives them itself. While it computes, a thread nudges
// them, so that the network works meanwhile; within one host there is only copying, which would take the same
// core as the computing.
class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(int rank, int size, Deadline deadline, HostWindow* window)
      : Communicator(rank, size, deadline), window_(window) {
    if (!MpiCommunicator::all_share_memory())
      thread_ = std::jthread([this](const std::stop_token& stop) { nudge(stop); });
  }

  std::string_view name() const override { return window_ != nullptr ? "MPI with shared memory" : "MPI"; }
  bool all_share_memory() const override { return window_ != nullptr && window_->size() == size(); }
  std::shared_ptr<void> allocate(std::size_t bytes) override {
    if (bytes < kLeastRegionBytes || !all_share_memory() || !window_->regions_reachable())
      return allocate_on_host(bytes);
    const auto region = std::make_shared<SharedRegion>(bytes);
    std::erase_if(regions_, [](const auto& known) { return known.expired(); });
    regions_.push_back(region);
    return {region, region->data()};
  }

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
    const bool through_window = all_share_memory()
                                    ? collective.kind != Collective::Kind::kBroadcast
                                    : window_ != nullptr && collective.kind == Collective::Kind::kAllReduce;
    if (const auto region = through_window ? region_of(collective.buffer) : nullptr) {
      plan_in_place(collective, region, *window_, rounds_, queue_);
    } else if (through_window && collective.kind != Collective::Kind::kAllToAll) {
      plan_with_window(collective, *window_, rounds_, queue_);
    } else {
      plan_with_mpi(collective, rank(), size(), queue_);
    }
    queued_.notify_one();
  }

  std::shared_ptr<SharedRegion> region_of(Buffer buffer) const {
    for (const auto& known : regions_) {
      if (auto region = known.lock(); region && region->holds(buffer.data)) return region;
    }
    return nullptr;
  }

  void abort() override {
    const std::scoped_lock lock(mutex_);
    queue_.clear();  // MPI can't cancel a collective, but one that is never tested again stands still
  }

  // Returns whether the queue is empty. Needs the lock.
  bool advance() {
    while (!queue_.empty()) {
      if (!queue_.front()()) return false;
      queue_.pop_front();
      heartbeat().beat();
    }
    return true;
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
  Stages queue_;
  HostWindow* window_;
  std::uint64_t rounds_ = 0;
  std::vector<std::weak_ptr<SharedRegion>> regions_;
  std::exception_ptr error_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Communicator> World::connect(Deadline deadline) const {
  return std::make_unique<MpiCommunicator>(rank_, size_, deadline, window_.get());
}

}  // namespace lockstep
