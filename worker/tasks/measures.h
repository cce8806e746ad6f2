#pragma once

#include "worker/core/batch.h"
#include "worker/core/metrics.h"

// Tasks share these helpers for their losses and metrics.
namespace lockstep {

// Takes logits [..., classes] and labels [...]. A label of kNoTarget adds nothing.
at::Tensor summed_cross_entropy(const at::Tensor& logits, const at::Tensor& labels, double smoothing = 0);

// Returns the batch's size, as a scalar on its device.
at::Tensor samples_in(const Batch& batch);

// Joins the sums into one float64 vector on the first one's device, as Task::evaluate() returns them.
at::Tensor joined(const Tensors& sums);

// Returns an evaluation whose main metric is the mean loss.
Evaluation evaluation_of_loss(double summed_loss, double count);
// Adds the accuracy, and makes it the evaluation's main metric.
void add_accuracy(Evaluation& evaluation, double correct, double count);

}  // namespace lockstep
