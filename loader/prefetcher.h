#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "loader/dataset.h"
#include "loader/sample_order.h"

namespace lockstep {

// One rank's slice of a global batch.
struct HostBatch {
  Cursor cursor;
  std::int64_t global_size = 0;
  std::int64_t size = 0;  // may be 0
  std::vector<std::shared_ptr<void>> fields;
  std::vector<std::string> skipped;      // why each bad sample was left out; `size` does not count them
  std::vector<std::int64_t> sample_ids;  // by row
  // For ragged fields: the micro-batches, whose rows follow each other in `sample_ids`. `fields` then has the
  // memory that they lie in.
  std::vector<RaggedBatch> ragged;
};

// Loads a rank's batches ahead, in order and across epochs, into a fixed ring of buffers.
class Prefetcher {
 public:
  struct Options {
    Cursor start;
    std::int64_t batches = 0;  // nothing past these is read
    int rank = 0;
    int ranks = 1;
    int threads = 1;  // with 0, next() does the loading
    int depth = 4;
    std::function<std::shared_ptr<void>(std::size_t)> allocate;
    bool skip_bad_samples = false;
    // The micro-batches in a slice of a global batch of that size. If set, each is read whole by one thread.
    std::function<std::int64_t(std::int64_t)> micro_batches;
    // As in a RaggedRequest.
    std::int64_t most_rows = 0;
    std::int64_t launch_overhead = 0;
    bool balances_lengths = true;  // with a launch_overhead: whether ranks may take each other's samples
  };

  // `dataset` must outlive this.
  Prefetcher(const Dataset& dataset, SampleOrder order, Options options);
  ~Prefetcher();

  // The batch holds until the next call. Throws what reading one of its samples threw.
  const HostBatch& next();
  // The rows that each field has room for.
  std::int64_t capacity() const { return divide_up(order_.batch_size({}), options_.ranks); }

 private:
  struct RingEntry {
    HostBatch batch;
    std::int64_t first_position = 0;
    std::int64_t rows = 0;
    std::int64_t claims = 0;
    std::int64_t claimed = 0;  // rows
    std::int64_t filled = 0;
    std::map<std::int64_t, std::string> bad_rows;
    std::exception_ptr error;
    std::size_t room = 0;  // for ragged fields, in the last of the batch's buffers
  };

  RingEntry& entry_of(std::int64_t batch) { return ring_[batch % std::ssize(ring_)]; }
  void open_free_slots();
  bool has_work();
  void fill_some(std::unique_lock<std::mutex>& lock);
  void read_one_by_one(RingEntry& entry, Range rows);
  void read_at_once(RingEntry& entry, Range rows);
  void read_rows(RingEntry& entry, Range rows);
  void read_ragged(RingEntry& entry);
  void work();
  std::byte* place(const RingEntry& entry, std::size_t field, std::int64_t row) const;
  std::vector<std::byte*> places(const RingEntry& entry, std::int64_t row) const;
  void close_gaps(RingEntry& entry) const;

  const Dataset& dataset_;
  const SampleOrder order_;
  const Options options_;
  const bool ragged_;
  std::vector<std::size_t> field_bytes_;  // none if they are ragged

  std::mutex mutex_;
  std::condition_variable work_available_;
  std::condition_variable batch_filled_;
  std::vector<RingEntry> ring_;
  Cursor cursor_;
  // Batch numbers: taken_ <= opened_, and loading_ is the oldest with unclaimed samples.
  std::int64_t taken_ = 0;
  std::int64_t loading_ = 0;
  std::int64_t opened_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;  // last, so that they end before the rest
};

}  // namespace lockstep
