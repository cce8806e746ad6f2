#pragma once

#include "worker/core/batch.h"
#include "worker/core/metrics.h"

// What tasks have in common when they measure.
namespace lockstep {

// Of logits [..., classes] and labels [...]. A label of kNoTarget adds nothing.
at::Tensor summed_cross_entropy(const at::Tensor& logits, const at::Tensor& labels, double smoothing = 0);

// The batch's size, on its device.
at::Tensor samples_in(const Batch& batch);

// One float64 vector, on the first one's device: what Task::evaluate() returns.
at::Tensor joined(const Tensors& sums);

// Has the mean loss as its main metric.
Evaluation evaluation_of_loss(double summed_loss, double count);
// Makes the accuracy its main metric.
void add_accuracy(Evaluation& evaluation, double correct, double count);

}  // namespace lockstep
