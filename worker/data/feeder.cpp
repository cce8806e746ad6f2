#include "worker/data/feeder.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/log.h"
#include "base/random.h"
#include "collectives/exchange.h"
#include "loader/indexed_source.h"
#include "worker/data/attention_mask.h"
#include "worker/rank/slices.h"

namespace lockstep {
namespace {

constexpr std::size_t kBadFilesNamed = 100;  // per rank

int loader_threads(const Rank& rank, const Dataset& dataset) {
  if (const auto batching = dataset.batching()) return batching->threads;
  if (!dataset.decodes()) return 1;
  // Beside a GPU the cores have little else to do.
  return std::max(1, rank.device.is_gpu() ? rank.cores - 1 : rank.cores / 4);
}

// Returns the loader's options for the rank's first slice.
IndexedSource::Options prefetching(const Rank& rank, const FeederSettings& settings, const Dataset& dataset,
                                   Cursor start, std::int64_t batches) {
  const Slices slices(rank.host, settings.virtual_ranks);
  const auto local_share = [&](int total) { return static_cast<int>(divide_up(total, slices.local.size)); };
  IndexedSource::Options options{
      .start = start,
      .batches = batches,
      .rank = static_cast<int>(slices.local.begin),
      .ranks = slices.count,
      .threads = local_share(settings.threads >= 0 ? settings.threads : loader_threads(rank, dataset)),
      .depth = settings.prefetch_batches,
      .allocate = [rank](std::size_t bytes) { return rank.device.allocate_staging(bytes); },
      .skip_bad_samples = settings.skip_bad_files,
      .plan = settings.micro_batches,
      .launch_overhead = settings.micro_batches && dataset.shapes_vary() ? settings.launch_overhead : 0,
      .balances_lengths = !slices.are_virtual};
  // Where a thread reads whole micro-batches, each thread needs a batch to read from.
  if (const auto batching = dataset.batching();
      batching && (batching->whole_micro_batches || is_ragged(dataset.fields())))
    options.depth = std::max(options.depth, options.threads);
  return options;
}

}  // namespace

Feeder::Feeder(const Rank& rank, const FeederSettings& settings, const Dataset& dataset, SampleOrder order,
               Cursor start, std::int64_t batches)
    : rank_(rank),
      // Agreeing takes an exchange in each step, so only data that can fail midway pays for it.
      before_failing_(dataset.batching() || dataset.decodes() ? settings.before_failing : nullptr),
      skip_bad_files_(settings.skip_bad_files),
      keeps_micro_batches_(settings.micro_batches.has_value()),
      expects_usual_shapes_(keeps_micro_batches_ && !dataset.shapes_vary()),
      balances_lengths_(keeps_micro_batches_ && dataset.shapes_vary() && settings.launch_overhead > 0 &&
                        settings.virtual_ranks == 0),
      order_(order),
      fields_(dataset.fields()),
      typical_(dataset.typical_fields()),
      channels_(Slices(rank.host, settings.virtual_ranks).local.size) {
  for (IndexedSource::Options options = prefetching(rank, settings, dataset, start, batches);
       Channel& channel : channels_) {
    channel.source = std::make_unique<IndexedSource>(dataset, order, options);
    channel.uploaders.push_back(rank.device.make_uploader());
    ++options.rank;
  }
  if (settings.drops_right_padding)
    one_ = at::ones({}, at::TensorOptions(rank.device.where()).dtype(at::kLong));
}

std::vector<const HostBatch*> Feeder::take_batches() const {
  std::vector<const HostBatch*> batches;
  std::exception_ptr error;
  try {
    for (const Channel& channel : channels_) batches.push_back(&channel.source->next());
  } catch (const Error&) {
    error = std::current_exception();
  }
  if (before_failing_ && any_rank(rank_.host, error != nullptr)) {
    before_failing_();
    // The rank that has failed reports that and ends the job, so it never joins this exchange.
    if (!error) any_rank(rank_.host, false);
  }
  if (error) std::rethrow_exception(error);
  return batches;
}

std::vector<DeviceBatch> Feeder::next_slices() {
  // Taking a batch hands the previous batch's memory back to the loader.
  const auto is_idle = [](const Channel& channel) {
    return std::ranges::all_of(channel.uploaders, &Uploader::idle);
  };
  rank_.peers.block_until([&] {
    return std::ranges::all_of(channels_, is_idle) && (!ragged_uploaded_ || ragged_uploaded_->done());
  });
  std::vector<DeviceBatch> slices;
  std::vector<std::string> skipped;
  const std::vector<const HostBatch*> batches = take_batches();
  for (Channel& channel : channels_) {
    const HostBatch& batch = *batches[slices.size()];
    slices.push_back(is_ragged(fields_) ? upload_ragged(channel, batch) : upload(channel, batch));
    slices.back().next = batch.next;
    slices.back().positions = batch.global_size;
    skipped.insert(skipped.end(), batch.skipped.begin(), batch.skipped.end());
  }
  if (!skip_bad_files_ || is_ragged(fields_)) return slices;
  const std::int64_t bad = count_skipped(skipped, slices.front().global_size);
  for (DeviceBatch& slice : slices) {
    slice.global_size -= bad;
    if (slice.global_size == 0) slice.planned_size = 0;
  }
  return slices;
}

DeviceBatch Feeder::upload(const Channel& channel, const HostBatch& batch) const {
  Tensors host;
  for (std::size_t f = 0; f < fields_.size(); ++f) {
    Shape shape = fields_[f].shape;
    shape.insert(shape.begin(), channel.source->capacity());
    host.push_back(tensor_over(batch.fields[f], shape, scalar_type(fields_[f].type), at::kCPU));
  }
  DeviceBatch result{batch.global_size,
                     batch.global_size,
                     batch.size,
                     {channel.uploaders[0]->upload(host, batch.size), names_of(fields_), batch.sample_ids},
                     batch.cursor};
  if (one_.defined() && has_only_right_padding({rows_of(host, 0, batch.size), names_of(fields_)})) {
    drop_attention_mask(result.fields, one_);
    result.form = DeviceBatch::Form::kWithoutMask;
  }
  return result;
}

// The returned micro-batches lie on the host, in the loader's memory.
std::vector<Batch> Feeder::micro_batches_of(const HostBatch& batch) const {
  std::vector<Batch> parts;
  for (auto ids = batch.sample_ids.begin(); const RaggedBatch& part : batch.ragged) {
    const std::int64_t rows = std::ssize(part.rows);
    Batch& host = parts.emplace_back(Tensors(), names_of(fields_), std::vector(ids, ids + rows));
    ids += rows;
    for (std::size_t f = 0; f < fields_.size(); ++f) {
      Shape shape = part.fields[f].shape;
      shape.insert(shape.begin(), rows);
      host.tensors.push_back(
          tensor_over({batch.fields.back(), part.places[f]}, shape, scalar_type(fields_[f].type), at::kCPU));
    }
  }
  return parts;
}

bool Feeder::has_usual_shapes(const HostBatch& batch) const {
  return expects_usual_shapes_ && batch.global_size == order_.global_batch &&
         std::ranges::all_of(batch.ragged, [&](const RaggedBatch& part) {
           return std::ranges::equal(part.fields, typical_, {}, &Field::shape, &Field::shape);
         });
}

DeviceBatch Feeder::upload_ragged(Channel& channel, const HostBatch& batch) {
  using enum DeviceBatch::Form;
  if (balances_lengths_) check_balancing(batch);
  const at::Device device = rank_.device.where();
  DeviceBatch result{batch.global_size,       batch.global_size, batch.size,
                     {{}, names_of(fields_)}, batch.cursor,      micro_batches_of(batch)};
  const bool drops_mask = one_.defined() && std::ranges::all_of(result.ragged, has_only_right_padding);
  result.form = !has_usual_shapes(batch) ? kIrregular : drops_mask ? kWithoutMask : kUsual;
  for (std::size_t number = 0; number < result.ragged.size(); ++number) {
    Batch& part = result.ragged[number];
    if (result.form == kIrregular) {
      for (at::Tensor& field : part.tensors) field = field.to(device, /*non_blocking=*/true);
    } else {
      if (number == channel.uploaders.size()) channel.uploaders.push_back(rank_.device.make_uploader());
      part.tensors = channel.uploaders[number]->upload(part.tensors, part[0].size(0));
    }
    if (drops_mask) drop_attention_mask(part, one_);
  }
  if (!ragged_uploaded_) ragged_uploaded_ = rank_.device.make_event();
  ragged_uploaded_->record();

  for (const Field& field : typical_) {
    Shape shape = field.shape;
    shape.insert(shape.begin(), 0);
    result.fields.tensors.push_back(
        at::empty(shape, at::TensorOptions(device).dtype(scalar_type(field.type))));
  }
  if (!keeps_micro_batches_ && batch.size > 0) result.fields = std::exchange(result.ragged, {}).front();
  return result;
}

// Each rank works out by itself who takes which sample, so they must all have found the same lengths.
void Feeder::check_balancing(const HostBatch& batch) const {
  const auto mark = [](std::int64_t id) {
    return static_cast<double>(Random(Purpose::kOrder, {id}).next() >> 40);
  };
  const Range slice = share_of(batch.global_size, rank_.host.size(), rank_.host.rank());
  std::array surplus{0.0};
  for (const std::int64_t id : batch.sample_ids) surplus[0] += mark(id);
  for (std::int64_t row = slice.begin; row < slice.begin + slice.size; ++row)
    surplus[0] -= mark(order_.id_at(batch.cursor.epoch, batch.cursor.position + row));
  sum_over_ranks(rank_.host, surplus);
  if (surplus[0] == 0) return;
  throw AgreedError(
      ExitCode::kBadInput,
      "the ranks find different lengths for one sample, which has random numbers of its own or "
      "differs between hosts; seed it from the global generators, or pass --group_by_length=false");
}

std::int64_t Feeder::count_skipped(const std::vector<std::string>& reasons, std::int64_t global_size) {
  static std::set<std::string> named;  // The set outlives the feeder, since each evaluation has a new one.
  for (const std::string& reason : reasons) {
    if (named.size() < kBadFilesNamed && named.insert(reason).second) log::warn("{}; leaving it out", reason);
  }
  std::array total{static_cast<double>(reasons.size())};
  sum_over_ranks(rank_.host, total);
  const auto count = static_cast<std::int64_t>(total[0]);
  skipped_ += count;
  skipped_in_a_row_ = count == global_size ? skipped_in_a_row_ + count : 0;
  if (skipped_in_a_row_ >= order_.samples)
    throw AgreedError(ExitCode::kBadInput, "--skip_bad_files has left no sample: every file is bad");
  return count;
}

}  // namespace lockstep
