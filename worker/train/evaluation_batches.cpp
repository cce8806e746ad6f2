#include "worker/train/evaluation_batches.h"

#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/random.h"
#include "collectives/exchange.h"
#include "loader/hold_out.h"
#include "worker/checkpoint/tensor_files.h"
#include "worker/device/autocast.h"
#include "worker/step/eager_step.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

// A model that draws noise gets the same samples together, from the same seed, on any number of ranks.
constexpr std::int64_t kSamplesPerSeed = 8;

// Pads the data set with its first sample, so that no rank's slice is ever short.
std::unique_ptr<Dataset> in_whole_batches(const Dataset& dataset, std::int64_t global_batch) {
  std::vector<std::int64_t> ids(divide_up(dataset.size(), global_batch) * global_batch);
  std::iota(ids.begin(), ids.begin() + dataset.size(), 0);
  return subset({std::shared_ptr<void>(), &dataset}, std::move(ids));
}

// Drops the padding samples, and seeds the noise by the slice's first sample.
void fix_noise(DeviceBatch& batch, std::int64_t samples, Task& task) {
  const std::vector<std::int64_t>& ids = batch.fields.sample_ids;
  batch.size = std::ranges::lower_bound(ids, samples) - ids.begin();
  if (batch.size == 0) return;
  for (Learner* learner : task.learners())
    learner->set_evaluation_seed(Random(Purpose::kEvaluation, {ids.front()}).next());
  batch.fields = batch.fields.rows(0, batch.size);
}

}  // namespace

std::optional<std::int64_t> for_each_evaluation_batch(const Run& run, const Dataset& dataset,
                                                      const EvaluationPass& pass) {
  const Context& context = run.context();
  const bool noisy = std::ranges::any_of(
      run.task().learners(), [](const Learner* learner) { return learner->draws_in_evaluation(); });
  const std::int64_t batch_size = (pass.one_by_one ? 1
                                   : noisy         ? kSamplesPerSeed
                                                   : evaluation_rows(context)) *
                                  context.slices().count;
  const auto filled = noisy ? in_whole_batches(dataset, batch_size) : nullptr;
  const Dataset& loaded = filled ? *filled : dataset;
  const SampleOrder order{loaded.size(), batch_size};
  FeederSettings feeding = feeder_settings(context);
  feeding.virtual_ranks = context.virtual_ranks();
  feeding.before_failing = pass.before_failing;
  Feeder feeder(context.rank, feeding, loaded, order, {}, order.steps_per_epoch());
  for (std::int64_t i = 0; i < order.steps_per_epoch(); ++i) {
    if (any_rank(context.rank.host, run.job().requests.stop_wanted())) return std::nullopt;
    std::vector<DeviceBatch> slices = feeder.next_slices();
    std::vector<SliceResult> results(slices.size());
    const auto compute = [&](std::int64_t index) {
      DeviceBatch& slice = slices[index];
      if (noisy) fix_noise(slice, dataset.size(), run.task());
      const c10::AutoGradMode no_grad(false);
      const Autocast autocast(context.rank.device.where().type(),
                              context.config.runtime().mixed_precision_dtype());
      if (slice.size > 0) results[index] = {pass.compute(slice.fields), slice.size};
    };
    const std::vector<Learner*> learners = run.task().learners();
    // All ranks learn of a failure, so that they can still save what they have trained.
    together(context.rank.host, [&] {
      explaining_memory(context.rank.device, learners,
                        [&] { for_each_slice(run.task(), slices.size(), compute); });
    });
    explaining_memory(context.rank.device, learners, [&] { pass.collect(std::move(results)); });
  }
  context.rank.synchronize();  // The device must finish before the feeder's memory is freed.
  return feeder.skipped();
}

void refuse_unlabelled(const Run& run, Split split) {
  const Context& context = run.context();
  const Dataset& dataset = run.task().dataset(split);
  const auto finds_a_label = [&](SampleOrder order, std::int64_t batches) {
    Feeder feeder(context.rank, feeder_settings(context), dataset, order, {}, batches);
    bool found = false;
    for (std::int64_t i = 0; i < batches && !found; ++i) {
      const DeviceBatch batch = feeder.next();
      const bool has_label = batch.size > 0 && !run.task().lacks_labels(batch.fields, split);
      found = any_rank(context.rank.host, has_label || run.job().requests.stop_wanted());
    }
    return found;
  };
  context.rank.activity.enter(Phase::kLoading);
  // The first sample of each rank nearly always has a label, so that is tried first.
  const SampleOrder all{dataset.size(), context.config.trainer().batch_size() * context.rank.host.size()};
  if (finds_a_label({dataset.size(), context.rank.host.size()}, 1) ||
      finds_a_label(all, all.steps_per_epoch()))
    return;
  throw AgreedError(
      ExitCode::kBadInput,
      fmt::format("no sample of the {} data has a label: the loss ignores them all, as it does {}",
                  split == Split::kTrain ? "training" : "evaluation", kNoTarget));
}

std::string serialised(const NamedTensors& tensors) {
  std::string bytes;
  write_tensors(tensors, [&](std::string_view piece) { bytes += piece; });
  return bytes;
}

std::vector<Tensors> gather_rows(Communicator& host, const std::vector<SliceResult>& local) {
  NamedTensors named;  // The names are "<slice> <place>", and sort like the slices.
  for (std::size_t slice = 0; slice < local.size(); ++slice) {
    for (std::size_t place = 0; const at::Tensor& tensor : local[slice].tensors) {
      if (tensor.dim() == 0 || tensor.size(0) != local[slice].rows)
        throw bad_input("the model's first output has the shape {} for {} samples, and so no row for each",
                        tensor.sizes(), local[slice].rows);
      named.push_back({fmt::format("{:09} {}", slice, place++), tensor.cpu()});
    }
  }
  const std::vector<std::string> files = gather_texts(host, serialised(named));
  if (host.rank() != 0) return {};
  std::vector<Tensors> parts;
  for (const std::string& file : files) {
    std::vector<NamedArray> arrays = read_safetensors({file});
    std::ranges::sort(arrays, {}, &NamedArray::name);
    for (const auto& [name, array] : arrays) {
      const std::size_t place = std::stoul(name.substr(name.find(' ')));
      parts.resize(std::max(parts.size(), place + 1));
      parts[place].push_back(to_tensor(array));
    }
  }
  return parts;
}

}  // namespace lockstep
