#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "loader/batch_plan.h"
#include "loader/batch_source.h"

namespace lockstep {

// This source reads a Dataset by index, in a SampleOrder. Its threads load ahead, across epochs, into a fixed
// ring of buffers.
class IndexedSource : public BatchSource {
 public:
  struct Options {
    Cursor start;
    std::int64_t batches = 0;  // The source reads no more than this many batches.
    int rank = 0;
    int ranks = 1;
    int threads = 1;  // With no threads, next() does the loading.
    int depth = 4;
    std::function<std::shared_ptr<void>(std::size_t)> allocate;
    bool skip_bad_samples = false;
    std::optional<BatchPlan> plan;     // Without a plan, a slice is one micro-batch.
    std::int64_t launch_overhead = 0;  // in tokens, as in RaggedRequest
    bool balances_lengths = true;      // With a launch_overhead, ranks may take each other's samples.
  };

  // `dataset` must outlive the source.
  IndexedSource(const Dataset& dataset, SampleOrder order, Options options);
  ~IndexedSource() override;

  const HostBatch& next() override;
  std::int64_t capacity() const override { return divide_up(order_.batch_size({}), options_.ranks); }

 private:
  struct RingEntry {
    HostBatch batch;
    std::int64_t first_position = 0;
    std::int64_t rows = 0;
    std::int64_t claims = 0;
    std::int64_t claimed = 0;  // in rows
    std::int64_t filled = 0;
    std::map<std::int64_t, std::string> bad_rows;
    std::exception_ptr error;
    std::size_t room = 0;  // bytes in the last buffer of a ragged batch
  };

  RingEntry& entry_of(std::int64_t batch) { return ring_[batch % std::ssize(ring_)]; }
  std::vector<Range> micro_batches(std::int64_t global_size, std::int64_t rows) const;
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
  const bool reads_whole_micro_batches_;
  std::vector<std::size_t> field_bytes_;  // empty for ragged fields

  std::mutex mutex_;
  std::condition_variable work_available_;
  std::condition_variable batch_filled_;
  std::vector<RingEntry> ring_;
  Cursor cursor_;
  // These count batches: taken_ <= opened_, and loading_ is the oldest with unclaimed samples.
  std::int64_t taken_ = 0;
  std::int64_t loading_ = 0;
  std::int64_t opened_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> threads_;  // The threads come last, so that they end before the other members.
};

}  // namespace lockstep
