#include "worker/step/eager_step.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "base/random.h"
#include "worker/core/parallel_for.h"
#include "worker/device/autocast.h"

namespace lockstep {
namespace {

void accumulate(at::Tensor& total, const at::Tensor& part) { total = total.defined() ? total + part : part; }

// What is the same whether a rank has one slice or several.
class EagerStep : public Step {
 public:
  EagerStep(const Rank& rank, const StepSettings& settings, const StepInput& input)
      : rank_(rank), settings_(settings), input_(input) {}

  std::int64_t global_size() const override { return input_.slices.front().global_size; }
  Cursor cursor() const override { return input_.slices.front().cursor; }

 protected:
  using Backward = std::function<void(const at::Tensor& loss, int chunk, bool last)>;

  // Undefined if `in` is.
  static at::Tensor count_in(const DeviceBatch& slice, const Counter& in) {
    at::Tensor own = in(slice.fields);
    if (!own.defined()) return own;
    for (const Batch& part : slice.ragged) own = own + in(part);
    return own.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  }

  void add_counts(const at::Tensor& total, const DeviceBatch& slice, const Counter& in) const {
    enter(Phase::kForward);
    for (const Batch& part : micro_batches(slice)) {
      const c10::AutoGradMode no_grad(false);
      const Autocast autocast(rank_.device.where().type(), settings_.mixed_precision);
      total.add_(in(part));
    }
  }

  at::Tensor sum_over_ranks(at::Tensor counted) const {
    enter(Phase::kCollectives);
    rank_.all_reduce(counted);
    return counted;
  }

  at::Tensor divisors(const at::Tensor& total, IfNone if_none) {
    const at::Tensor none = total.eq(0);
    if (if_none == IfNone::kChangeNothing) labelled_ = (none.dim() > 1 ? none.all(1) : none).logical_not();
    return total.masked_fill(none, 1).to(input_.control.scalar_type());  // the weights' type
  }

  // Returns the slice's parts of the members' losses, if it has any.
  Tensors forward_and_backward(Learner& learner, const Loss& loss, const DeviceBatch& slice,
                               const Backward& backward) const {
    const std::vector<Batch> parts = micro_batches(slice);
    Tensors totals(parts.empty() ? 0 : learner.replica.members());
    for (const Batch& fields : parts) {
      int member = 0;
      for (int chunk = 0; chunk < learner.replica.vmap_chunks(); ++chunk) {
        // Members share no weight, so the gradient of the sum is each one's own.
        at::Tensor sum;
        for (const at::Tensor& mean : forward(loss, fields, chunk)) {
          accumulate(sum, learner.optimizer.scaled(member, mean));
          accumulate(totals[member++], mean.detach());
        }
        enter(Phase::kBackward);
        backward(sum, chunk, &fields == &parts.back());
      }
    }
    return totals;
  }

  static double share_of_samples(const DeviceBatch& slice) {
    return slice.size == 0 ? 0 : static_cast<double>(slice.size) / static_cast<double>(slice.global_size);
  }

  void apply(Learner& learner) {
    enter(Phase::kUpdate);
    const at::Tensor labelled = std::exchange(labelled_, {});
    learner.optimizer.step(labelled.defined() ? labelled.expand({learner.replica.members()}).contiguous()
                                              : labelled);
    if (global_size() == 0 || !learner.replica.has_average()) return;
    at::Tensor counts = labelled.defined() ? labelled.any() : labelled;
    if (rank_.peers.abort_flag() != nullptr) {
      const at::Tensor is_sound = learner.optimizer.was_aborted().logical_not();
      counts = counts.defined() ? counts.logical_and(is_sound) : is_sound;
    }
    learner.replica.update_average(counts);
  }

  const Rank& rank() const { return rank_; }
  const StepInput& input() const { return input_; }
  std::uint64_t seed_of(std::int64_t slice) const { return noise_seed(settings_, input_.step, slice); }

 private:
  void enter(Phase phase) const {
    if (parallel_index() == 0) rank_.activity.enter(phase);
  }

  // Empty ones come last. They are run only to take part in BatchNorm's collectives.
  std::vector<Batch> micro_batches(const DeviceBatch& slice) const {
    const std::int64_t passes = settings_.batches.micro_batches(slice.planned_size);
    const std::int64_t rows = std::ssize(slice.fields.sample_ids);
    std::vector<Batch> parts = slice.ragged;
    for (std::int64_t pass = std::ssize(parts);
         pass < (settings_.sync_batch_norm ? passes : std::min(passes, rows)); ++pass) {
      const Range own = share_of(rows, passes, pass);
      parts.push_back(slice.fields.rows(own.begin, own.size));
    }
    return parts;
  }

  Tensors forward(const Loss& loss, const Batch& fields, int chunk) const {
    enter(Phase::kForward);
    const Autocast autocast(rank_.device.where().type(), settings_.mixed_precision);
    Tensors means;
    for (const LossTerms& terms : loss(fields, chunk)) {
      at::Tensor& mean = means.emplace_back();
      for (const LossTerm& term : terms)
        accumulate(mean, std::visit([&](const auto& count) { return term.sum.div(count); }, term.count));
    }
    return means;
  }

  const Rank& rank_;
  const StepSettings& settings_;
  const StepInput& input_;
  at::Tensor labelled_;  // for the next update, by member or for all
};

// The device has been seeded for the rank's one slice.
class RankStep : public EagerStep {
 public:
  using EagerStep::EagerStep;

  Count count(const Counter& in, IfNone if_none) override {
    const at::Tensor own = count_in(slice(), in);
    if (!own.defined()) return static_cast<double>(global_size());
    return divisors(sum_over_ranks(own), if_none);
  }

  at::Tensor counts(const Counter& in, const Shape& shape, IfNone if_none, bool draws) override {
    const at::Tensor own = input().control.new_zeros(shape, at::kDouble);
    add_counts(own, slice(), in);
    if (draws) rank().device.seed(seed_of(rank().host.rank()));
    return divisors(sum_over_ranks(own), if_none);
  }

  void update(Learner& learner, const Loss& loss) override {
    const bool updates = !rank().activity.is_rehearsing();
    learner.reducer.begin();
    auto undo = c10::make_scope_exit([&] { learner.reducer.abandon(); });
    const Tensors losses = forward_and_backward(
        learner, loss, slice(),
        [&](const at::Tensor& sum, int, bool last) { learner.reducer.backward(sum, updates && last); });
    if (!updates) return;
    learner.reducer.finish(losses, share_of_samples(slice()), input().control);
    apply(learner);
    undo.release();
  }

 private:
  const DeviceBatch& slice() const { return input().slices.front(); }
};

// Each slice is computed as by a rank of its own, and every sum over the slices has a fixed order.
class VirtualStep : public EagerStep {
 public:
  VirtualStep(const Rank& rank, const StepSettings& settings, const StepInput& input, Task& task)
      : EagerStep(rank, settings, input), task_(task), slices_(rank.host, settings.virtual_ranks) {
    seed_task();
  }

  Count count(const Counter& in, IfNone if_none) override {
    Tensors own;
    for (const DeviceBatch& slice : input().slices) {
      seed(std::ssize(own));
      own.push_back(count_in(slice, in));
    }
    seed_task();
    if (!own.front().defined()) return static_cast<double>(global_size());
    const at::Tensor by_slice = zeros_by_slice(own.front().sizes().vec());
    for (std::int64_t number = slices_.local.begin; const at::Tensor& counted : own)
      by_slice[number++].copy_(counted);
    return divisors(sum_over_ranks(by_slice).sum(0), if_none);
  }

  at::Tensor counts(const Counter& in, const Shape& shape, IfNone if_none, bool /*draws*/) override {
    const at::Tensor by_slice = zeros_by_slice(shape);
    for_each_slice(task_, input().slices.size(), [&](std::int64_t index) {
      seed(index);
      add_counts(by_slice[slices_.local.begin + index], input().slices[index], in);
    });
    seed_task();
    return divisors(sum_over_ranks(by_slice).sum(0), if_none);
  }

  void update(Learner& learner, const Loss& loss) override {
    if (!learner.slice_reducer) throw bad_input("this task does not set up its models for --virtual_ranks");
    SliceReducer& reducer = *learner.slice_reducer;
    const auto compute = [&](std::int64_t index) {
      const DeviceBatch& slice = input().slices[index];
      seed(index);
      reducer.begin();
      const Tensors losses =
          forward_and_backward(learner, loss, slice,
                               [&](const at::Tensor& sum, int chunk, bool) { reducer.backward(sum, chunk); });
      reducer.end(slices_.local.begin + index, losses, share_of_samples(slice), input().control);
    };
    learner.reducer.begin();
    for_each_slice(task_, input().slices.size(), compute,
                   [&](Range group) { reducer.add({slices_.local.begin + group.begin, group.size}); });
    reducer.finish();
    apply(learner);
    ++updates_;
    seed_task();
  }

 private:
  // Only one rank fills each row, so their sum over the ranks is exact.
  at::Tensor zeros_by_slice(Shape shape) const {
    shape.insert(shape.begin(), slices_.count);
    return input().control.new_zeros(shape, at::kDouble);
  }

  // A later update of the same step, as a GAN makes, gets other numbers.
  void seed(std::int64_t index) const {
    rank().device.seed(seed_of((updates_ * slices_.count) + slices_.local.begin + index));
  }

  // What the task draws outside its slices is the same on every rank.
  void seed_task() { rank().device.seed(seed_of(-++task_seeds_)); }

  Task& task_;
  Slices slices_;
  std::int64_t updates_ = 0;
  std::int64_t task_seeds_ = 0;
};

}  // namespace

void run_eagerly(const Rank& rank, const StepSettings& settings, Task& task, const StepInput& input) {
  if (settings.virtual_ranks > 0) {
    VirtualStep step(rank, settings, input, task);
    task.train(step);
  } else {
    RankStep step(rank, settings, input);
    task.train(step);
  }
}

std::uint64_t noise_seed(const StepSettings& settings, std::int64_t step, std::int64_t slice) {
  return Random(Purpose::kDropout, {settings.seed, step, slice}).next();
}

int slices_at_once(Task& task) {
  const auto threads = static_cast<int>(task.learners().front()->replica.slice_flats().size());
  return task.is_thread_safe() ? std::max(1, threads) : 1;
}

void for_each_slice(Task& task, std::size_t count, const std::function<void(std::int64_t)>& work,
                    const std::function<void(Range)>& after) {
  const auto total = static_cast<std::int64_t>(count);
  const std::int64_t most = slices_at_once(task);
  for (std::int64_t first = 0; first < total; first += most) {
    const Range group{first, std::min(most, total - first)};
    parallel_for(static_cast<int>(group.size), [&](int index) { work(first + index); });
    if (after) after(group);
  }
}

}  // namespace lockstep
