#pragma once

#include "loader/batch_plan.h"
#include "loader/batch_source.h"
#include "worker/core/batch.h"
#include "worker/rank/rank.h"

namespace lockstep {

// One slice of a global batch, on the device.
struct DeviceBatch {
  // Full batches of one form, other than kIrregular, have the same shapes and addresses, as a replay needs.
  enum class Form : std::uint8_t { kUsual, kWithoutMask, kIrregular };

  std::int64_t planned_size = 0;  // global_size and the bad files that were left out; 0 if none is left
  std::int64_t global_size = 0;
  std::int64_t size = 0;
  Batch fields;
  Cursor cursor;
  // Where shapes vary, and there is a BatchPlan: the micro-batches. `fields` then has no rows.
  std::vector<Batch> ragged;
  Form form = Form::kUsual;
  Cursor next;  // The next global batch begins here.
  std::int64_t positions =
      0;  // The global batch takes up so many positions of its epoch, bad files included.
};

struct FeederSettings {
  int threads;  // -1 chooses
  int prefetch_batches;
  bool skip_bad_files;
  std::optional<BatchPlan> micro_batches;  // without it, a slice is one
  std::int64_t launch_overhead = 0;        // as in a RaggedRequest; read only with a BatchPlan
  int virtual_ranks = 0;
  bool drops_right_padding = false;  // as a Signature may allow
  // If any rank fails to read a file or Python data, all ranks call this before that one throws.
  std::function<void()> before_failing;
};

// A data set's batches, loaded ahead and brought to the device.
class Feeder {
 public:
  Feeder(const Rank& rank, const FeederSettings& settings, const Dataset& dataset, SampleOrder order,
         Cursor start, std::int64_t batches);

  // This rank's slices of the next global batch. Work on the previous one must have been launched.
  // Collective.
  std::vector<DeviceBatch> next_slices();
  // Without virtual ranks, there is one.
  DeviceBatch next() { return next_slices().front(); }
  // The bad files that all ranks have left out so far.
  std::int64_t skipped() const { return skipped_; }

 private:
  // What brings one slice.
  struct Channel {
    std::unique_ptr<BatchSource> source;
    // One, or for ragged batches of the usual shapes, one for each micro-batch.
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
  at::Tensor one_;  // stands in for attention masks, if they may be dropped
};

}  // namespace lockstep
