#include "worker/step/eager_step.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <ranges>

#include "base/random.h"
#include "worker/core/parallel_for.h"
#include "worker/device/autocast.h"

namespace lockstep {
namespace {

void accumulate(at::Tensor& total, const at::Tensor& part) { total = total.defined() ? total + part : part; }

// Each of this rank's slices is computed as if by a rank of its own. Without virtual ranks there is one.
class EagerStep : public Step {
 public:
  EagerStep(const Rank& rank, const StepSettings& settings, const StepInput& input, Task& task)
      : rank_(rank),
        settings_(settings),
        input_(input),
        task_(task),
        slices_(rank.host, settings.virtual_ranks),
        seeds_(slices_.are_virtual || !rank.device.can_capture() || !is_replayable(task)) {
    seed_task();
  }

  std::int64_t global_size() const override { return input_.slices.front().global_size; }
  Cursor cursor() const override { return input_.slices.front().cursor; }

  Count count(const Counter& in, IfNone if_none) override {
    at::Tensor table;
    for (std::int64_t index = 0; index < std::ssize(input_.slices); ++index) {
      const DeviceBatch& slice = input_.slices[index];
      seed(index, 0);
      at::Tensor counted = in(slice.fields);
      if (!counted.defined()) continue;
      for (const Batch& part : slice.ragged) counted = counted + in(part);
      if (!table.defined()) table = new_table(counted.sizes().vec());
      table[slices_.first_local_row() + index].copy_(counted);
    }
    seed_task();
    if (!table.defined()) return static_cast<double>(global_size());
    return divisors(table, if_none);
  }

  at::Tensor counts(const Counter& in, const Shape& shape, IfNone if_none) override {
    const at::Tensor table = new_table(shape);
    for_each_slice(task_, input_.slices.size(), [&](std::int64_t index) {
      enter(Phase::kForward);
      const c10::AutoGradMode no_grad(false);
      for (int number = 0; const Batch& part : micro_batches(input_.slices[index])) {
        seed(index, number++);
        const Autocast autocast(rank_.device.where().type(), settings_.mixed_precision);
        table[slices_.first_local_row() + index].add_(in(part));
      }
    });
    seed_task();
    return divisors(table, if_none);
  }

  void update(Learner& learner, const Loss& loss) override {
    learner.gradients.begin();
    const auto unless_committed = c10::make_scope_exit([&] { learner.gradients.roll_back_buffers(); });
    for_each_slice(
        task_, input_.slices.size(), [&](std::int64_t index) { run_slice(learner, loss, index); },
        [&](Range group) { learner.reducer->add_slices({slices_.local.begin + group.begin, group.size}); });
    if (input_.is_dry_run) return;
    learner.reducer->finish();
    apply(learner);
    ++updates_;
    seed_task();
  }

 private:
  void run_slice(Learner& learner, const Loss& loss, std::int64_t index) const {
    const DeviceBatch& slice = input_.slices[index];
    const std::vector<Batch> parts = micro_batches(slice);
    Tensors losses(parts.empty() ? 0 : learner.store.members());
    learner.reducer->begin_slice();
    for (int number = 0; const Batch& part : parts) {
      seed(index, number++);
      int member = 0;
      for (int chunk = 0; chunk < learner.store.vmap_chunks(); ++chunk) {
        // Members share no weight, so the gradient of the sum is each one's own.
        at::Tensor sum;
        for (const at::Tensor& mean : forward(loss, part, chunk)) {
          accumulate(sum, learner.optimizer.scaled(member, mean));
          accumulate(losses[member++], mean.detach());
        }
        enter(Phase::kBackward);
        learner.reducer->backward(sum, chunk, &part == &parts.back() && !input_.is_dry_run);
      }
    }
    if (input_.is_dry_run) return;
    const double share =
        slice.size == 0 ? 0 : static_cast<double>(slice.size) / static_cast<double>(slice.global_size);
    learner.reducer->end_slice({slices_.local.begin + index, losses, share, input_.control});
  }

  // Returns the micro-batch's part of each member's mean loss.
  Tensors forward(const Loss& loss, const Batch& batch, int chunk) const {
    enter(Phase::kForward);
    const Autocast autocast(rank_.device.where().type(), settings_.mixed_precision);
    Tensors means;
    for (const LossTerms& terms : loss(batch, chunk)) {
      at::Tensor& mean = means.emplace_back();
      for (const LossTerm& term : terms)
        accumulate(mean, std::visit([&](const auto& count) { return term.sum.div(count); }, term.count));
    }
    return means;
  }

  void apply(Learner& learner) {
    enter(Phase::kUpdate);
    const at::Tensor labelled = std::exchange(labelled_, {});
    learner.optimizer.step(labelled.defined() ? labelled.expand({learner.store.members()}).contiguous()
                                              : labelled);
    if (global_size() == 0 || !learner.average) return;
    at::Tensor counts = labelled.defined() ? labelled.any() : labelled;
    if (rank_.peers.abort_flag() != nullptr) {
      const at::Tensor is_sound = learner.optimizer.was_aborted().logical_not();
      counts = counts.defined() ? counts.logical_and(is_sound) : is_sound;
    }
    learner.average->update(counts);
  }

  // Empty micro-batches are run only to take part in the collectives of synchronised BatchNorm.
  std::vector<Batch> micro_batches(const DeviceBatch& slice) const {
    const std::vector<Range> bounds =
        settings_.batches.micro_batches(slice.planned_size, std::ssize(slice.fields.sample_ids));
    std::vector<Batch> parts = slice.ragged;
    for (const Range rows : bounds | std::views::drop(parts.size())) {
      if (rows.size > 0 || settings_.sync_batch_norm)
        parts.push_back(slice.fields.rows(rows.begin, rows.size));
    }
    return parts;
  }

  at::Tensor new_table(Shape shape) const {
    shape.insert(shape.begin(), slices_.table_rows());
    return input_.control.new_zeros(shape, at::kDouble);
  }

  // Sums a table of counts over all slices, and returns the totals in the weights' type. A 0 becomes 1.
  at::Tensor divisors(const at::Tensor& table, IfNone if_none) {
    enter(Phase::kCollectives);
    rank_.all_reduce(table);
    const at::Tensor total = table.sum(0);
    const at::Tensor none = total.eq(0);
    if (if_none == IfNone::kChangeNothing) labelled_ = (none.dim() > 1 ? none.all(1) : none).logical_not();
    return total.masked_fill(none, 1).to(input_.control.scalar_type());
  }

  // Each micro-batch of each update has its own seed, so it draws the same numbers when it runs again. A CUDA
  // graph can't capture seeding, so a step that may be captured continues from the stepper's seed.
  void seed(std::int64_t index, int micro_batch) const {
    if (!seeds_) return;
    const std::int64_t slice = (updates_ * slices_.count) + slices_.local.begin + index;
    rank_.device.seed(noise_seed(settings_, input_.step, slice, micro_batch));
  }

  // What the task draws outside its losses has seeds that no slice has. With virtual ranks, it must be the
  // same on every rank.
  void seed_task() {
    const std::int64_t key = (++task_seeds_ * slices_.ranks) + rank_.host.rank();
    if (seeds_)
      rank_.device.seed(noise_seed(settings_, input_.step, slices_.are_virtual ? -task_seeds_ : -key));
  }

  void enter(Phase phase) const {
    if (parallel_index() == 0) rank_.activity.enter(phase);
  }

  const Rank& rank_;
  const StepSettings& settings_;
  const StepInput& input_;
  Task& task_;
  Slices slices_;
  bool seeds_;
  at::Tensor labelled_;  // This tells the next update whether anything was counted, by member or for all.
  std::int64_t updates_ = 0;
  std::int64_t task_seeds_ = 0;
};

}  // namespace

void run_eagerly(const Rank& rank, const StepSettings& settings, Task& task, const StepInput& input) {
  EagerStep step(rank, settings, input, task);
  task.train(step);
}

std::uint64_t noise_seed(const StepSettings& settings, std::int64_t step, std::int64_t slice,
                         int micro_batch) {
  Random seeds(Purpose::kDropout, {settings.seed, step, slice});
  for (int earlier = 0; earlier < micro_batch; ++earlier) seeds.next();
  return seeds.next();
}

int slices_at_once(Task& task) {
  const auto threads = static_cast<int>(task.learners().front()->store.slice_flats().size());
  return task.is_thread_safe() ? std::max(1, threads) : 1;
}

void for_each_slice(Task& task, std::size_t count, const std::function<void(std::int64_t)>& work,
                    const std::function<void(Range)>& after) {
  const auto total = static_cast<std::int64_t>(count);
  const std::int64_t most = count > 1 ? slices_at_once(task) : 1;
  for (std::int64_t first = 0; first < total; first += most) {
    const Range group{first, std::min(most, total - first)};
    parallel_for(static_cast<int>(group.size), [&](int index) { work(first + index); });
    if (after) after(group);
  }
}

}  // namespace lockstep
