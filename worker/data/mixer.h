#pragma once

#include "loader/mixed_pairs.h"
#include "worker/core/batch.h"
#include "worker/core/tensors.h"

namespace lockstep {

// A Mixer implements Mixup and CutMix: it pairs the training samples, and mixes the pairs on the device.
class Mixer {
 public:
  // `input` is one sample's shape as the model gets it; its rows are the dimension `row_axis` of that, and
  // its columns the next. Throws bad input for data that can't be mixed.
  Mixer(const Dataset& samples, MixingSettings settings, const Shape& input, std::int64_t row_axis);

  const Dataset& dataset() const { return *pairs_; }
  // Returns whether the members of an array get different inputs.
  bool differs_by_member() const { return by_member_; }

  // Mixes a batch of dataset(), whose two inputs `samples` and `partners` must be ready for the model.
  at::Tensor mixed(const at::Tensor& samples, const at::Tensor& partners, const Batch& batch,
                   int member) const;
  // Returns the weight of each sample's own label, for a batch of dataset().
  at::Tensor label_weights(const Batch& batch, int member) const { return plans(batch, member).select(1, 0); }

 private:
  at::Tensor plans(const Batch& batch, int member) const {
    return batch[kMixingPlans].select(1, by_member_ ? member : 0);
  }

  std::unique_ptr<Dataset> pairs_;
  bool by_member_;
  bool blends_ = false;
  bool cuts_ = false;
  std::int64_t row_axis_;  // This axis counts the batch dimension too.
};

}  // namespace lockstep
