#include "worker/train/feeder.h"

#include <algorithm>

namespace lockstep {
namespace {

int loader_threads(const Context& context, const Dataset& dataset) {
  if (const std::int64_t asked = context.config.runtime().num_workers(); asked >= 0)
    return static_cast<int>(asked);
  if (!dataset.decodes()) return 1;
  // Beside a GPU the cores have little else to do.
  return std::max(1, context.device.is_gpu() ? context.cores - 1 : context.cores / 4);
}

at::ScalarType scalar_type(Field::Type type) {
  return type == Field::Type::kUint8 ? at::kByte : type == Field::Type::kInt64 ? at::kLong : at::kFloat;
}

}  // namespace

Feeder::Feeder(const Context& context, const Dataset& dataset, SampleOrder order, Cursor start,
               std::int64_t batches)
    : context_(context),
      fields_(dataset.fields()),
      prefetcher_(
          dataset, order,
          {.start = start,
           .batches = batches,
           .rank = context.host.rank(),
           .ranks = context.host.size(),
           .threads = loader_threads(context, dataset),
           .depth = static_cast<int>(context.config.runtime().prefetch_batches()),
           .allocate = [&context](std::size_t bytes) { return context.device.allocate_staging(bytes); }}),
      uploader_(context.device.make_uploader()) {}

DeviceBatch Feeder::next() {
  // Taking a batch hands the last one's memory back to the loader.
  context_.peers.block_until([&] { return uploader_->idle(); });
  const HostBatch& batch = prefetcher_.next();
  Tensors host;
  for (std::size_t f = 0; f < fields_.size(); ++f) {
    Shape shape = fields_[f].shape;
    shape.insert(shape.begin(), prefetcher_.capacity());
    host.push_back(tensor_over(batch.fields[f], shape, scalar_type(fields_[f].type), at::kCPU));
  }
  return {batch.global_size, batch.size, uploader_->upload(host, batch.size)};
}

}  // namespace lockstep
