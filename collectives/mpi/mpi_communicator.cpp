#include <algorithm>
#include <condition_variable>
#include <exception>
#include <limits>
#include <mutex>
#include <thread>

#include "collectives/exchange.h"
#include "collectives/mpi/host_window.h"
#include "collectives/mpi/shared_region.h"
#include "collectives/mpi/stages.h"
#include "collectives/mpi/world.h"

namespace lockstep {
namespace {

constexpr std::chrono::microseconds kBackgroundPause{500};
// The caller finishes a smaller collective sooner than the background thread would wake.
constexpr std::size_t kLeastBackgroundBytes = 4096;
// A smaller buffer passes through the window's staging buffers, and is not worth a file descriptor.
constexpr std::size_t kLeastRegionBytes = std::size_t{64} << 10;

// MPI takes calls from one thread at a time, so all communicators share this lock. It also guards their
// queues.
std::mutex mpi_mutex;

// This communicator works through a queue of stages, which a waiting caller drives itself. While the caller
// computes, a background thread drives them, so that the network stays busy. Within one host there is no such
// thread, since its copying would compete with the computation for the same core.
class MpiCommunicator : public Communicator {
 public:
  // Only the communicator of all ranks can have a window.
  MpiCommunicator(MPI_Comm group, int rank, int size, Deadline deadline, HostWindow* window)
      : Communicator(rank, size, deadline), group_(group), window_(window) {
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

  void wait_for(Ticket ticket, Stream /*stream*/) override {
    block_until([&] {
      const std::scoped_lock lock(mpi_mutex);
      if (error_) std::rethrow_exception(error_);
      return advance(ticket);
    });
  }

  // MPI's split blocks without a deadline, so the exchange before it proves that every rank has come.
  std::unique_ptr<Communicator> split(int colour) override {
    const std::vector<int> colours = gather_values(*this, colour);
    const auto first = static_cast<int>(std::ranges::find(colours, colour) - colours.begin());
    const auto place = static_cast<int>(std::count(colours.begin(), colours.begin() + rank(), colour));
    const auto members = static_cast<int>(std::ranges::count(colours, colour));
    MPI_Comm group = MPI_COMM_NULL;
    const std::scoped_lock lock(mpi_mutex);
    check_mpi(MPI_Comm_split(group_, first, place, &group));
    return std::make_unique<MpiCommunicator>(group, place, members, deadline(), nullptr);
  }

  void close() override {
    const std::scoped_lock lock(mpi_mutex);
    if (group_ != MPI_COMM_WORLD && group_ != MPI_COMM_NULL && !failed()) MPI_Comm_free(&group_);
  }

 private:
  void start(const Collective& collective, Ticket ticket, Stream /*stream*/) override {
    const std::scoped_lock lock(mpi_mutex);
    const bool through_window = all_share_memory()
                                    ? collective.kind != Collective::Kind::kBroadcast
                                    : window_ != nullptr && collective.kind == Collective::Kind::kAllReduce;
    if (const auto region = through_window ? region_of(collective.buffer) : nullptr) {
      plan_in_place(collective, region, *window_, rounds_, queue_);
    } else if (through_window && collective.kind != Collective::Kind::kAllToAll) {
      plan_with_window(collective, *window_, rounds_, queue_);
    } else {
      plan_with_mpi(collective, group_, rank(), size(), queue_);
    }
    queue_.emplace_back([this, ticket] {
      finished_ = ticket;
      return true;
    });
    if (collective.buffer.bytes() >= kLeastBackgroundBytes) queued_.notify_one();
  }

  std::shared_ptr<SharedRegion> region_of(Buffer buffer) const {
    for (const auto& known : regions_) {
      if (auto region = known.lock(); region && region->holds(buffer.data)) return region;
    }
    return nullptr;
  }

  void abort() override {
    const std::scoped_lock lock(mpi_mutex);
    queue_.clear();  // MPI can't cancel a collective, but one that is never tested again stands still.
  }

  // Runs stages, and returns whether the collective `until` has finished. The caller holds the lock.
  bool advance(Ticket until) {
    while (finished_ < until && !queue_.empty()) {
      if (!queue_.front()()) return false;
      queue_.pop_front();
      heartbeat().beat();
    }
    return true;
  }

  void nudge(const std::stop_token& stop) {
    std::unique_lock lock(mpi_mutex);
    while (queued_.wait(lock, stop, [this] { return !queue_.empty(); }) && !stop.stop_requested()) {
      try {
        advance(std::numeric_limits<Ticket>::max());
      } catch (...) {
        error_ = std::current_exception();
        return;
      }
      lock.unlock();
      std::this_thread::sleep_for(kBackgroundPause);
      lock.lock();
    }
  }

  MPI_Comm group_;
  std::condition_variable_any queued_;
  Stages queue_;
  Ticket finished_ = 0;
  HostWindow* window_;
  std::uint64_t rounds_ = 0;
  std::vector<std::weak_ptr<SharedRegion>> regions_;
  std::exception_ptr error_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Communicator> World::connect(Deadline deadline) const {
  return std::make_unique<MpiCommunicator>(MPI_COMM_WORLD, rank_, size_, deadline, window_.get());
}

}  // namespace lockstep
