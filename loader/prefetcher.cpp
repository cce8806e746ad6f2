#include "loader/prefetcher.h"

#include <algorithm>
#include <stdexcept>

namespace lockstep {
namespace {

// Threads share a batch in runs of this many samples, so that more threads need no more buffers.
constexpr std::int64_t kSamplesPerClaim = 16;

}  // namespace

Prefetcher::Prefetcher(const Dataset& dataset, SampleOrder order, Options options)
    : dataset_(dataset),
      order_(order),
      options_(std::move(options)),
      ring_(std::clamp<std::int64_t>(options_.batches, 1, options_.depth + 1)),
      cursor_(options_.start) {
  for (const Field& field : dataset.fields()) field_bytes_.push_back(field.bytes());
  for (Slot& entry : ring_) {
    for (const std::size_t bytes : field_bytes_)
      entry.batch.fields.push_back(options_.allocate(bytes * capacity()));
  }
  open_free_slots();
  for (int i = 0; i < options_.threads; ++i) threads_.emplace_back([this] { work(); });
}

Prefetcher::~Prefetcher() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  work_available_.notify_all();
}

const HostBatch& Prefetcher::next() {
  std::unique_lock lock(mutex_);
  if (taken_ == options_.batches) throw std::logic_error("no batch is left");
  const Slot& wanted = slot(taken_++);
  open_free_slots();
  work_available_.notify_all();
  while (wanted.filled < wanted.batch.size) {
    if (threads_.empty() && has_work()) {
      fill_some(lock);
    } else {
      batch_filled_.wait(lock);
    }
  }
  if (wanted.error) std::rethrow_exception(wanted.error);
  return wanted.batch;
}

void Prefetcher::open_free_slots() {
  const std::int64_t oldest_in_use = std::max<std::int64_t>(0, taken_ - 1);
  has_work();  // moves loading_ off the slots that are about to be reused
  for (; opened_ < std::min(options_.batches, oldest_in_use + std::ssize(ring_)); ++opened_) {
    Slot& entry = slot(opened_);
    entry.batch.cursor = cursor_;
    entry.batch.global_size = order_.batch_size(cursor_);
    const Range slice = share_of(entry.batch.global_size, options_.ranks, options_.rank);
    entry.batch.size = slice.size;
    entry.first_position = cursor_.position + slice.begin;
    entry.claimed = entry.filled = 0;
    entry.error = nullptr;
    cursor_ = order_.next(cursor_);
  }
}

bool Prefetcher::has_work() {
  while (loading_ < opened_ && slot(loading_).claimed == slot(loading_).batch.size) ++loading_;
  return loading_ < opened_;
}

void Prefetcher::fill_some(std::unique_lock<std::mutex>& lock) {
  Slot& entry = slot(loading_);
  const std::int64_t begin = entry.claimed;
  const std::int64_t end = entry.claimed = std::min(begin + kSamplesPerClaim, entry.batch.size);
  lock.unlock();

  std::exception_ptr error;
  try {
    const std::int64_t epoch = entry.batch.cursor.epoch;
    std::vector<std::byte*> places(field_bytes_.size());
    for (std::int64_t row = begin; row < end; ++row) {
      for (std::size_t f = 0; f < places.size(); ++f)
        places[f] = static_cast<std::byte*>(entry.batch.fields[f].get()) + (row * field_bytes_[f]);
      dataset_.read({order_.id_at(epoch, entry.first_position + row), epoch}, places);
    }
  } catch (...) {
    error = std::current_exception();
  }

  lock.lock();
  if (!entry.error) entry.error = error;
  entry.filled += end - begin;
  if (entry.filled == entry.batch.size) batch_filled_.notify_all();
}

void Prefetcher::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_available_.wait(lock, [this] { return stopping_ || has_work(); });
    if (stopping_) return;
    fill_some(lock);
  }
}

}  // namespace lockstep
