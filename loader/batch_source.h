#pragma once

#include <memory>
#include <string>
#include <vector>

#include "loader/dataset.h"
#include "loader/sample_order.h"

namespace lockstep {

// A HostBatch is one slice of a global batch, in the loader's memory.
struct HostBatch {
  Cursor cursor;  // The global batch begins here.
  Cursor next;    // A run that is saved after this batch resumes here.
  std::int64_t global_size = 0;
  std::int64_t size = 0;  // A slice may be empty.
  std::vector<std::shared_ptr<void>> fields;
  std::vector<std::string> skipped;      // one reason per bad sample; not counted in `size`
  std::vector<std::int64_t> sample_ids;  // indexed by row
  // Ragged fields come as micro-batches, whose rows follow each other in `sample_ids`. `fields` then has the
  // memory that they lie in.
  std::vector<RaggedBatch> ragged;
};

// A source gives one slice of each global batch, in order, from the cursor at which it was opened. Each batch
// says where it lies, so its reader needs to know neither the size of the data nor its order.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Returns the next batch, which is valid until the next call. Rethrows any error from reading its samples.
  virtual const HostBatch& next() = 0;
  // Returns the number of rows that each field's memory has room for.
  virtual std::int64_t capacity() const = 0;
};

}  // namespace lockstep
