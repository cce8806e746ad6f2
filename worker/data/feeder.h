#pragma once

#include "loader/batch_plan.h"
#include "loader/batch_source.h"
#include "worker/core/batch.h"
#include "worker/rank/rank.h"

namespace lockstep {

// A DeviceBatch is one slice of a global batch, on the device.
struct DeviceBatch {
  // Full batches of one form, other than kIrregular, have the same shapes and addresses, as a replay needs.
  enum class Form : std::uint8_t { kUsual, kWithoutMask, kIrregular };

  std::int64_t planned_size = 0;  // This is global_size plus the skipped files, or 0 if no sample is left.
  std::int64_t global_size = 0;
  std::int64_t size = 0;
  Batch fields;
  Cursor cursor;
  // Where shapes vary and there is a BatchPlan, `ragged` holds the micro-batches, and `fields` has no rows.
  std::vector<Batch> ragged;
  Form form = Form::kUsual;
  Cursor next;                 // The next global batch begins here.
  std::int64_t positions = 0;  // The global batch spans this many positions of its epoch, bad files included.
};

struct FeederSettings {
  int threads;  // With -1, the feeder chooses.
  int prefetch_batches;
  bool skip_bad_files;
  std::optional<BatchPlan> micro_batches;  // Without a plan, a slice is one micro-batch.
  std::int64_t launch_overhead = 0;  // This is a RaggedRequest's launch_overhead, and needs a BatchPlan.
  int virtual_ranks = 0;
  bool drops_right_padding = false;  // A model's Signature says whether this is allowed.
  // If a rank fails to read a file or Python data, all ranks call this before that rank throws.
  std::function<void()> before_failing;
};

// A Feeder loads a data set's batches ahead, and brings them to the device.
class Feeder {
 public:
  Feeder(const Rank& rank, const FeederSettings& settings, const Dataset& dataset, SampleOrder order,
         Cursor start, std::int64_t batches);

  // Returns this rank's slices of the next global batch, once all work on the previous one has been launched.
  // Collective.
  std::vector<DeviceBatch> next_slices();
  // Returns the only slice that a rank has without virtual ranks.
  DeviceBatch next() { return next_slices().front(); }
  // Returns how many bad files all ranks have left out so far.
  std::int64_t skipped() const { return skipped_; }

 private:
  // A Channel loads and uploads one slice.
  struct Channel {
    std::unique_ptr<BatchSource> source;
    // Ragged batches of the usual shapes have an uploader for each micro-batch. Other batches use one.
    std::vector<std::unique_ptr<Uploader>> uploaders;
  };

  std::vector<const HostBatch*> take_batches() const;
  std::int64_t count_skipped(const std::vector<std::string>& reasons, std::int64_t global_size);
  DeviceBatch upload(const Channel& channel, const HostBatch& batch) const;
  DeviceBatch upload_ragged(Channel& channel, const HostBatch& batch);
  std::vector<Batch> micro_batches_of(const HostBatch& batch) const;
  bool has_usual_shapes(const HostBatch& batch) const;
  void check_balancing(const HostBatch& batch) const;

  Rank rank_;
  std::function<void()> before_failing_;
  bool skip_bad_files_;
  bool keeps_micro_batches_;
  bool expects_usual_shapes_;
  bool balances_lengths_;
  SampleOrder order_;
  std::int64_t skipped_ = 0;
  std::int64_t skipped_in_a_row_ = 0;
  std::vector<Field> fields_;
  std::vector<Field> typical_;
  std::vector<Channel> channels_;
  std::unique_ptr<Event> ragged_uploaded_;
  at::Tensor one_;  // This scalar stands in for attention masks, if they may be dropped.
};

}  // namespace lockstep
