#include "loader/indexed_source.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace lockstep {
namespace {

// Threads share a batch in runs of this many samples, so that more threads need no more buffers.
constexpr std::int64_t kSamplesPerClaim = 16;

}  // namespace

IndexedSource::IndexedSource(const Dataset& dataset, SampleOrder order, Options options)
    : dataset_(dataset),
      order_(order),
      options_(std::move(options)),
      ragged_(is_ragged(dataset.fields())),
      reads_whole_micro_batches_(!ragged_ &&
                                 dataset.batching().value_or(Dataset::Batching{}).whole_micro_batches),
      ring_(std::clamp<std::int64_t>(options_.batches, 1, options_.depth + 1)),
      cursor_(options_.start) {
  if (!ragged_) std::ranges::transform(dataset.fields(), std::back_inserter(field_bytes_), &Field::bytes);
  for (RingEntry& entry : ring_) {
    for (const std::size_t bytes : field_bytes_)
      entry.batch.fields.push_back(options_.allocate(bytes * capacity()));
  }
  open_free_slots();
  for (int i = 0; i < options_.threads; ++i) threads_.emplace_back([this] { work(); });
}

IndexedSource::~IndexedSource() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  work_available_.notify_all();
}

const HostBatch& IndexedSource::next() {
  std::unique_lock lock(mutex_);
  if (taken_ == options_.batches) throw std::logic_error("no batch is left");
  RingEntry& wanted = entry_of(taken_++);
  open_free_slots();
  work_available_.notify_all();
  while (wanted.filled < wanted.rows) {
    if (threads_.empty() && has_work()) {
      fill_some(lock);
    } else {
      batch_filled_.wait(lock);
    }
  }
  if (wanted.error) std::rethrow_exception(wanted.error);
  if (!ragged_) close_gaps(wanted);
  return wanted.batch;
}

std::byte* IndexedSource::place(const RingEntry& entry, std::size_t field, std::int64_t row) const {
  return static_cast<std::byte*>(entry.batch.fields[field].get()) + (row * field_bytes_[field]);
}

std::vector<std::byte*> IndexedSource::places(const RingEntry& entry, std::int64_t row) const {
  std::vector<std::byte*> all(field_bytes_.size());
  for (std::size_t f = 0; f < all.size(); ++f) all[f] = place(entry, f, row);
  return all;
}

void IndexedSource::close_gaps(RingEntry& entry) const {
  entry.batch.skipped.clear();
  entry.batch.size = entry.bad_rows.empty() ? entry.rows : entry.bad_rows.begin()->first;
  for (std::int64_t row = entry.batch.size; row < entry.rows; ++row) {
    if (const auto bad = entry.bad_rows.extract(row)) {
      entry.batch.skipped.push_back(bad.mapped());
      continue;
    }
    for (std::size_t f = 0; f < field_bytes_.size(); ++f)
      std::memcpy(place(entry, f, entry.batch.size), place(entry, f, row), field_bytes_[f]);
    entry.batch.sample_ids[entry.batch.size++] = entry.batch.sample_ids[row];
  }
  entry.batch.sample_ids.resize(entry.batch.size);
}

std::vector<Range> IndexedSource::micro_batches(std::int64_t global_size, std::int64_t rows) const {
  return options_.plan ? options_.plan->micro_batches(global_size, rows) : std::vector<Range>{{0, rows}};
}

void IndexedSource::open_free_slots() {
  const std::int64_t oldest_in_use = std::max<std::int64_t>(0, taken_ - 1);
  has_work();  // This moves loading_ off the entries that are about to be reused.
  for (; opened_ < std::min(options_.batches, oldest_in_use + std::ssize(ring_)); ++opened_) {
    RingEntry& entry = entry_of(opened_);
    entry.batch.cursor = cursor_;
    entry.batch.global_size = order_.batch_size(cursor_);
    const Range slice = share_of(entry.batch.global_size, options_.ranks, options_.rank);
    // A ragged slice is one claim, even if it is empty: it may get samples from its neighbours.
    entry.rows = ragged_ ? 1 : slice.size;
    entry.batch.sample_ids.resize(entry.rows);
    entry.bad_rows.clear();
    entry.first_position = cursor_.position + slice.begin;
    entry.claims = entry.claimed = entry.filled = 0;
    entry.error = nullptr;
    cursor_ = entry.batch.next = order_.next(cursor_);
  }
}

bool IndexedSource::has_work() {
  while (loading_ < opened_ && entry_of(loading_).claimed == entry_of(loading_).rows) ++loading_;
  return loading_ < opened_;
}

void IndexedSource::read_one_by_one(RingEntry& entry, Range rows) {
  const auto [epoch, position] = entry.batch.cursor;
  for (std::int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
    try {
      dataset_.read({entry.batch.sample_ids[row], epoch, position}, places(entry, row));
    } catch (const BadSample& bad) {
      if (!options_.skip_bad_samples)
        throw bad_input("{}; --skip_bad_files leaves such files out", bad.what());
      const std::scoped_lock briefly(mutex_);
      entry.bad_rows[row] = bad.what();
    }
  }
}

void IndexedSource::read_at_once(RingEntry& entry, Range rows) {
  std::vector<SampleKey> keys;
  for (const std::int64_t id : std::span(entry.batch.sample_ids).subspan(rows.begin, rows.size))
    keys.push_back({id, entry.batch.cursor.epoch, entry.batch.cursor.position});
  dataset_.read_rows(keys, places(entry, rows.begin));
}

void IndexedSource::read_rows(RingEntry& entry, Range rows) {
  for (std::int64_t row = rows.begin; row < rows.begin + rows.size; ++row)
    entry.batch.sample_ids[row] = order_.id_at(entry.batch.cursor.epoch, entry.first_position + row);
  dataset_.batching() ? read_at_once(entry, rows) : read_one_by_one(entry, rows);
}

void IndexedSource::read_ragged(RingEntry& entry) {
  HostBatch& batch = entry.batch;
  const auto batching = dataset_.batching();
  const int group_size =
      options_.launch_overhead > 0 && options_.balances_lengths && batching ? batching->balancing_ranks : 1;
  RaggedRequest request{.local = options_.rank % group_size,
                        .most_rows = options_.plan ? options_.plan->most_rows() : 0,
                        .launch_overhead = options_.launch_overhead};
  const int first = options_.rank - request.local;
  for (int rank = first; rank < std::min(first + group_size, options_.ranks); ++rank) {
    const auto [epoch, position] = batch.cursor;
    const Range slice = share_of(batch.global_size, options_.ranks, rank);
    request.slices.push_back(slice.size);
    for (std::int64_t row = slice.begin; row < slice.begin + slice.size; ++row)
      request.keys.push_back({order_.id_at(epoch, position + row), epoch, position});
  }
  for (const Range rows : micro_batches(batch.global_size, request.slices[request.local]))
    request.micro_batches.push_back(rows.size);
  // Outgrown buffers are kept, since freeing pinned memory waits for the GPU. Together they are smaller than
  // the last.
  request.reserve = [&](std::size_t bytes) {
    if (bytes >= entry.room) batch.fields.push_back(options_.allocate(entry.room = std::bit_ceil(bytes + 1)));
    return static_cast<std::byte*>(batch.fields.back().get());
  };

  batch.ragged = request.keys.empty() ? std::vector<RaggedBatch>() : dataset_.read_ragged(request);
  batch.sample_ids.clear();
  for (const RaggedBatch& part : batch.ragged) {
    for (const std::int64_t row : part.rows) batch.sample_ids.push_back(request.keys.at(row).id);
  }
  batch.size = std::ssize(batch.sample_ids);
}

void IndexedSource::fill_some(std::unique_lock<std::mutex>& lock) {
  RingEntry& entry = entry_of(loading_);
  const Range rows = reads_whole_micro_batches_
                         ? micro_batches(entry.batch.global_size, entry.rows)[entry.claims++]
                         : Range{entry.claimed, std::min(kSamplesPerClaim, entry.rows - entry.claimed)};
  entry.claimed += rows.size;
  lock.unlock();

  std::exception_ptr error;
  try {
    ragged_ ? read_ragged(entry) : read_rows(entry, rows);
  } catch (...) {
    error = std::current_exception();
  }

  lock.lock();
  if (!entry.error) entry.error = error;
  entry.filled += rows.size;
  if (entry.filled == entry.rows) batch_filled_.notify_all();
}

void IndexedSource::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_available_.wait(lock, [this] { return stopping_ || has_work(); });
    if (stopping_) return;
    fill_some(lock);
  }
}

}  // namespace lockstep
