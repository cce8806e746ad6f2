#include "worker/data/feeder.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/log.h"
#include "collectives/exchange.h"

namespace lockstep {
namespace {

constexpr std::size_t kBadFilesNamed = 100;  // per rank

int loader_threads(const Rank& rank, const Dataset& dataset) {
  if (const auto batching = dataset.batching()) return batching->threads;
  if (!dataset.decodes()) return 1;
  // Beside a GPU the cores have little else to do.
  return std::max(1, rank.device.is_gpu() ? rank.cores - 1 : rank.cores / 4);
}

Prefetcher::Options prefetching(const Rank& rank, const FeederSettings& settings, const Dataset& dataset,
                                Cursor start, std::int64_t batches) {
  Prefetcher::Options options{
      .start = start,
      .batches = batches,
      .rank = rank.host.rank(),
      .ranks = rank.host.size(),
      .threads = settings.threads >= 0 ? settings.threads : loader_threads(rank, dataset),
      .depth = settings.prefetch_batches,
      .allocate = [rank](std::size_t bytes) { return rank.device.allocate_staging(bytes); },
      .skip_bad_samples = settings.skip_bad_files};
  if (const auto batching = dataset.batching(); batching && batching->whole_micro_batches) {
    options.depth = std::max(options.depth, options.threads);  // or some would have nothing to read
    options.micro_batches = [plan = settings.micro_batches](std::int64_t size) {
      return plan ? plan->micro_batches(size) : 1;
    };
  }
  return options;
}

}  // namespace

Feeder::Feeder(const Rank& rank, const FeederSettings& settings, const Dataset& dataset, SampleOrder order,
               Cursor start, std::int64_t batches)
    : rank_(rank),
      skip_bad_files_(settings.skip_bad_files),
      samples_(dataset.size()),
      fields_(dataset.fields()),
      prefetcher_(dataset, order, prefetching(rank, settings, dataset, start, batches)),
      uploader_(rank.device.make_uploader()) {}

DeviceBatch Feeder::next() {
  // Taking a batch hands the last one's memory back to the loader.
  rank_.peers.block_until([&] { return uploader_->idle(); });
  const HostBatch& batch = prefetcher_.next();
  Tensors host;
  for (std::size_t f = 0; f < fields_.size(); ++f) {
    Shape shape = fields_[f].shape;
    shape.insert(shape.begin(), prefetcher_.capacity());
    host.push_back(tensor_over(batch.fields[f], shape, scalar_type(fields_[f].type), at::kCPU));
  }
  const std::int64_t good = batch.global_size - count_skipped(batch);
  return {good > 0 ? batch.global_size : 0,
          good,
          batch.size,
          {uploader_->upload(host, batch.size), FieldNames(fields_), batch.sample_ids},
          batch.cursor};
}

std::int64_t Feeder::count_skipped(const HostBatch& batch) {
  if (!skip_bad_files_) return 0;
  static std::set<std::string> named;  // across feeders, since each evaluation has a new one
  for (const std::string& reason : batch.skipped) {
    if (named.size() < kBadFilesNamed && named.insert(reason).second) log::warn("{}; leaving it out", reason);
  }
  std::array total{static_cast<double>(batch.skipped.size())};
  sum_over_ranks(rank_.host, total);
  const auto count = static_cast<std::int64_t>(total[0]);
  skipped_ += count;
  skipped_in_a_row_ = count == batch.global_size ? skipped_in_a_row_ + count : 0;
  if (skipped_in_a_row_ >= samples_)
    throw AgreedError(ExitCode::kBadInput, "--skip_bad_files has left no sample: every file is bad");
  return count;
}

}  // namespace lockstep
