#pragma once

#include "worker/parallel/gradients.h"

namespace lockstep {

// A reducer runs backward, and sums the gradients of all slices of a global batch into a model's Gradients.
//
// For each update, a rank takes each of its slices through begin_slice(), any number of backward() calls and
// end_slice(). Slices may run in parallel, within one parallel_for(). It then calls add_slices() for those,
// and finish() after the last.
class Reducer {
 public:
  virtual ~Reducer() = default;

  virtual void begin_slice() = 0;
  // `last` is true for each chunk's last micro-batch, whose gradients may leave as soon as they are complete.
  virtual void backward(const at::Tensor& loss, int chunk, bool last) = 0;
  virtual void end_slice(const SliceOutcome& outcome) = 0;
  virtual void add_slices(Range /*slices*/) {}
  // Completes the sums on every rank. Collective.
  virtual void finish() = 0;
};

// This reducer takes one slice on each rank, and all-reduces it in buckets. With `overlap`, they leave while
// backward is still running. That can't be if backward issues collectives of its own, as synchronised
// BatchNorm does: a bucket would come between those on some ranks only.
std::unique_ptr<Reducer> make_bucketed_reducer(const ParameterStore& store, const Gradients& gradients,
                                               const Rank& rank, bool overlap);

// This reducer sums the slices of virtual ranks, with the same bits on any number of real ones. No library's
// all-reduce promises an order, so the ranks exchange pieces of their partial sums, and add those themselves.
std::unique_ptr<Reducer> make_ordered_reducer(const ParameterStore& store, const Gradients& gradients,
                                              const Rank& rank, const Slices& slices);

}  // namespace lockstep
