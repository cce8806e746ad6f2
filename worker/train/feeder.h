#pragma once

#include "loader/prefetcher.h"
#include "worker/context.h"

namespace lockstep {

// One rank's slice of a global batch, on the device.
struct DeviceBatch {
  std::int64_t global_size = 0;
  std::int64_t size = 0;
  Tensors fields;
};

// A data set's batches, loaded ahead and brought to the device.
class Feeder {
 public:
  Feeder(const Context& context, const Dataset& dataset, SampleOrder order, Cursor start,
         std::int64_t batches);

  // Work on the batch before must have been launched.
  DeviceBatch next();

 private:
  const Context& context_;
  std::vector<Field> fields_;
  Prefetcher prefetcher_;
  std::unique_ptr<Uploader> uploader_;
};

}  // namespace lockstep
