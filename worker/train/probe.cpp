#include "worker/train/probe.h"

#include "collectives/exchange.h"
#include "worker/tasks/settings.h"
#include "worker/train/evaluation.h"

namespace lockstep {
namespace {

void add_node(Probe& probe, const Node& node, const Stack& results) {
  if (results.empty() || !(results[0].isTensor() || results[0].isTensorList())) return;
  const bool is_batch_norm = node.op == "aten::batch_norm" || node.op.starts_with("lockstep::batch_norm");
  for (const at::Tensor& output :
       results[0].isTensor() ? Tensors{results[0].toTensor()} : results[0].toTensorVector()) {
    if (!output.is_view()) probe.bytes_per_sample += output.numel() * output.element_size();
    const bool single_value = is_batch_norm && output.numel() == output.size(1);
    if (single_value && !probe.single_value_batch_norm) probe.single_value_batch_norm = node.module;
  }
}

}  // namespace

Probe probe_model(const Context& context, Task& task) {
  const Dataset& dataset = task.dataset(Split::kTrain);
  const DeviceBatch first = [&] {
    Feeder feeder(context.rank, feeder_settings(context), dataset, {dataset.size(), 1}, {}, dataset.size());
    DeviceBatch batch = feeder.next();
    while (batch.global_size == 0) batch = feeder.next();
    for (at::Tensor& field : batch.fields.tensors) field = field.clone();
    context.rank.synchronize();
    return batch;
  }();
  Probe probe;
  for (Learner* learner : task.learners())
    learner->replica.observe(
        [&probe](const Node& node, const Stack& results) { add_node(probe, node, results); });
  together(context.rank.host, [&] {
    if (first.size == 1) evaluate_batch(context, task, first, Split::kTrain);
  });
  for (Learner* learner : task.learners()) learner->replica.observe(nullptr);
  return probe;
}

}  // namespace lockstep
