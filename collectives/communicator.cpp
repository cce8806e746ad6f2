#include "collectives/communicator.h"

#include <new>
#include <stdexcept>
#include <thread>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::align_val_t kAlignment{64};
// A wait first spins, for latency, and then sleeps, to leave the core to whoever is late.
constexpr Seconds kSpinTime{0.005};
constexpr std::chrono::microseconds kNap{50};

}  // namespace

Ticket Communicator::all_reduce(Buffer buffer, Stream stream) {
  return begin("all_reduce", {Collective::Kind::kAllReduce, buffer}, stream);
}

Ticket Communicator::broadcast(Buffer buffer, int root, Stream stream) {
  if (root < 0 || root >= size_) throw std::invalid_argument("broadcast from a rank that does not exist");
  return begin("broadcast", {Collective::Kind::kBroadcast, buffer, root}, stream);
}

Ticket Communicator::all_gather(Buffer buffer, Stream stream) {
  if (buffer.count % size_ != 0) throw std::invalid_argument("all_gather needs equal parts");
  return begin("all_gather", {Collective::Kind::kAllGather, buffer}, stream);
}

Ticket Communicator::reduce_scatter(Buffer buffer, Stream stream) {
  if (buffer.count % size_ != 0) throw std::invalid_argument("reduce_scatter needs equal parts");
  return begin("reduce_scatter", {Collective::Kind::kReduceScatter, buffer}, stream);
}

Ticket Communicator::all_to_all(Buffer buffer, void* received, Stream stream) {
  if (size_ == 1 || buffer.count % size_ != 0)
    throw std::invalid_argument("all_to_all needs several equal parts");
  return begin("all_to_all", {Collective::Kind::kAllToAll, buffer, 0, received}, stream);
}

Ticket Communicator::begin(std::string_view name, const Collective& collective, Stream stream) {
  heartbeat().note_collective(name, collective.buffer.bytes());
  if (size_ > 1 && collective.buffer.count > 0) guarded([&] { start(collective, ++started_, stream); });
  return started_;
}

void Communicator::block_until(const std::function<bool()>& done) {
  heartbeat().set_waiting(true);
  guarded([&] {
    auto began = Clock::now();
    for (auto polled = began; !done();) {
      check_health();
      heartbeat().check_interrupt();
      if (since(std::exchange(polled, Clock::now())) > kSuspensionGap) began = polled;
      const Seconds waited = since(began);
      if (std::min(waited, heartbeat().silence()) > deadline_.timeout) {
        throw Error(ExitCode::kRankLost,
                    fmt::format("{} made no progress for {:g} s; the last collective was {}", name(),
                                deadline_.timeout.count(), heartbeat().last_collective()));
      }
      waited < kSpinTime ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
    }
  });
  heartbeat().beat();
  heartbeat().set_waiting(false);
}

void Communicator::guarded(const std::function<void()>& action) {
  if (failed_) throw Error(ExitCode::kRankLost, fmt::format("{} was used after it had failed", name()));
  try {
    action();
  } catch (...) {
    defers_abort_ ? mark_failed() : give_up();
    throw;
  }
  if (failed_) throw Error(ExitCode::kRankLost, fmt::format("{} was aborted", name()));
}

void Communicator::flag_abort_in(const std::shared_ptr<void>& flag) {
  abort_flag_ = std::static_pointer_cast<bool>(flag);
  *abort_flag_ = false;
}

void Communicator::mark_failed() {
  failed_ = true;
  if (abort_flag_) std::atomic_ref(*abort_flag_).store(true);
}

void Communicator::give_up() {
  mark_failed();
  if (!aborted_.exchange(true)) abort();
}

void Communicator::defer_abort(bool defers) {
  defers_abort_ = defers && abort_flag_ != nullptr;
  if (!defers && failed_) give_up();
}

std::shared_ptr<void> allocate_on_host(std::size_t bytes) {
  return {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
}

}  // namespace lockstep
