#include "worker/step/stepper.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "base/log.h"
#include "base/random.h"
#include "collectives/exchange.h"
#include "worker/device/autocast.h"

namespace lockstep {
namespace {

// cuDNN's tuning, cuBLAS's workspace and NCCL's connections all come on first use, and none can be recorded.
constexpr std::int64_t kStepsBeforeRecording = 3;

void accumulate(at::Tensor& total, const at::Tensor& part) { total = total.defined() ? total + part : part; }

class EagerStep : public Step {
 public:
  EagerStep(const Rank& rank, const StepSettings& settings, const DeviceBatch& batch,
            const at::Tensor& control, std::uint64_t seed)
      : rank_(rank), settings_(settings), batch_(batch), control_(control), seed_(seed) {}

  std::int64_t global_size() const override { return batch_.global_size; }

  Cursor cursor() const override { return batch_.cursor; }

  Count count(const Counter& in, IfNone if_none) override {
    at::Tensor own = in(batch_.fields);
    if (!own.defined()) return static_cast<double>(batch_.global_size);
    for (const Batch& part : batch_.ragged) own = own + in(part);
    return divisors(own.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true), if_none);
  }

  at::Tensor counts(const Counter& in, const Shape& shape, IfNone if_none, bool draws) override {
    rank_.activity.enter(Phase::kForward);
    const at::Tensor own = control_.new_zeros(shape, at::kDouble);
    for (const Batch& part : micro_batches()) {
      const c10::AutoGradMode no_grad(false);
      const Autocast autocast(rank_.device.where().type(), settings_.mixed_precision);
      own.add_(in(part));
    }
    if (draws) rank_.device.seed(seed_);
    return divisors(own, if_none);
  }

  void update(Learner& learner, const Loss& loss) override {
    const bool updates = !rank_.activity.is_rehearsing();
    learner.reducer.begin();
    const auto undo = c10::make_scope_exit([&] {
      if (!updates) learner.reducer.abandon();
    });
    const std::vector<Batch> parts = micro_batches();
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
        rank_.activity.enter(Phase::kBackward);
        learner.reducer.backward(sum, updates && &fields == &parts.back());
      }
    }
    if (!updates) return;
    const double share =
        batch_.size == 0 ? 0 : static_cast<double>(batch_.size) / static_cast<double>(batch_.global_size);
    learner.reducer.finish(totals, share, control_);
    rank_.activity.enter(Phase::kUpdate);
    const at::Tensor labelled = std::exchange(labelled_, {});
    learner.optimizer.step(labelled.defined() ? labelled.expand({learner.replica.members()}).contiguous()
                                              : labelled);
    if (batch_.global_size > 0)
      learner.replica.update_average(labelled.defined() ? labelled.any() : labelled);
  }

 private:
  // Empty ones come last. They are run only to take part in BatchNorm's collectives.
  std::vector<Batch> micro_batches() const {
    const std::int64_t passes = settings_.batches.micro_batches(batch_.planned_size);
    const std::int64_t rows = std::ssize(batch_.fields.sample_ids);
    std::vector<Batch> parts = batch_.ragged;
    for (std::int64_t pass = std::ssize(parts);
         pass < (settings_.sync_batch_norm ? passes : std::min(passes, rows)); ++pass) {
      const Range own = share_of(rows, passes, pass);
      parts.push_back(batch_.fields.rows(own.begin, own.size));
    }
    return parts;
  }

  at::Tensor divisors(const at::Tensor& counted, IfNone if_none) {
    rank_.activity.enter(Phase::kCollectives);
    rank_.all_reduce(counted);
    const at::Tensor none = counted.eq(0);
    if (if_none == IfNone::kChangeNothing) labelled_ = (none.dim() > 1 ? none.all(1) : none).logical_not();
    return counted.masked_fill(none, 1).to(control_.scalar_type());  // the weights' type
  }

  Tensors forward(const Loss& loss, const Batch& fields, int chunk) const {
    rank_.activity.enter(Phase::kForward);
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
  const DeviceBatch& batch_;
  const at::Tensor& control_;
  std::uint64_t seed_;
  at::Tensor labelled_;  // for the next update, by member or for all
};

}  // namespace

Stepper::Stepper(const Rank& rank, StepSettings settings, Task& task)
    : rank_(rank),
      settings_(std::move(settings)),
      task_(task),
      learners_(task.learners()),
      control_(flat_zeros(rank, kControlWords, learners_.front()->replica.weights().scalar_type())) {
  const std::int64_t asked = settings_.steps_in_flight;
  ring_.resize(asked > 0 ? asked : rank.device.is_gpu() ? 2 : 1);
  const std::int64_t bytes = learners_.front()->optimizer.verdicts().bytes().numel();
  for (PendingStep& pending : ring_) {
    pending.verdicts = tensor_over(rank.device.allocate_staging(learners_.size() * bytes),
                                   {std::ssize(learners_), bytes}, at::kByte, at::kCPU);
    pending.arrived = rank.device.make_event();
  }
}

void Stepper::launch(const DeviceBatch& batch, const StepRecord& record, ControlFlags flags) {
  if (in_flight() == capacity()) throw std::logic_error("a step must be retired first");
  const bool full = batch.global_size == settings_.batches.global_batch;
  for (Learner* learner : learners_) learner->replica.set_full_step(full);
  if (full) {
    const bool dropped = crowded_ && !replay_;
    if (full_steps_ == kStepsBeforeRecording || dropped) try_to_record(batch);
    ++full_steps_;
  } else {
    make_room();
  }

  send_step_values(record, flags);
  if (full && replay_) {
    rank_.activity.enter(Phase::kForward);
    replay_();
  } else {
    run(batch);
  }

  PendingStep& pending = ring_[launched_++ % capacity()];
  for (std::int64_t i = 0; const Learner* learner : learners_) {
    pending.verdicts[i++].copy_(learner->optimizer.verdicts().bytes(), /*non_blocking=*/true);
  }
  pending.arrived->record();
  pending.record = record;
  in_flight_.push_back(&pending);
}

// All that differs between full steps, apart from the batch, goes to the device here.
void Stepper::send_step_values(const StepRecord& record, ControlFlags flags) {
  for (Learner* learner : learners_) {
    for (int member = 0; const StepRecord::Member& entry : record.members)
      learner->optimizer.set_learning_rate(member++, entry.lr);
    learner->replica.set_average_step(record.step);
  }
  if (flags != sent_) {
    control_[kStopWord].fill_(flags.stop);
    control_[kSaveWord].fill_(flags.save);
    sent_ = flags;
  }
  seed_ = Random(Purpose::kDropout, {settings_.seed, record.step, rank_.host.rank()}).next();
  rank_.device.seed(seed_);
}

void Stepper::run(const DeviceBatch& batch) {
  EagerStep step(rank_, settings_, batch, control_, seed_);
  task_.train(step);
}

void Stepper::rehearse(const Batch& samples) {
  const std::int64_t rows = std::ssize(samples.sample_ids);
  const DeviceBatch batch{1, rows * rank_.host.size(), rows, samples.rows(0, 0), {}, {samples}};
  EagerStep step(rank_, settings_, batch, control_, seed_);
  rank_.activity.set_rehearsing(true);
  const auto end = c10::make_scope_exit([this] { rank_.activity.set_rehearsing(false); });
  task_.train(step);
}

void Stepper::try_to_record(const DeviceBatch& batch) {
  if (!rank_.device.can_record() || !settings_.cuda_graphs || !task_.can_replay()) return;
  if (is_ragged(task_.dataset(Split::kTrain).fields()))
    return log::info("steps run eagerly, and not as a CUDA graph, because the batches' shapes vary");
  rank_.synchronize();
  const bool again = std::exchange(crowded_, false);
  // Seeding marks cuDNN's dropout state as stale. A task's own RNN then fails to be captured, where otherwise
  // the graph would keep a buffer that the next eager step frees.
  rank_.device.seed(0);
  try {
    together(rank_.host, [&] { replay_ = rank_.device.record([this, batch] { run(batch); }, rank_.peers); });
  } catch (const AgreedError& error) {
    replay_ = nullptr;
    // As bad flags, since trainrun would restart anything else into the same failure.
    if (any_rank(rank_.host, rank_.peers.failed())) {
      throw AgreedError(
          ExitCode::kBadInput,
          fmt::format("{}; that was while capturing a CUDA graph, so try --cuda_graphs=false", error.what()));
    }
    return log::info("steps run eagerly, because they can't be captured as a CUDA graph: {}", error.what());
  }
  crowded_ = any_rank(rank_.host, !rank_.device.has_room_beside_recording());
  if (again) return;
  log::info("full steps now replay as one CUDA graph; a short batch has other shapes, and runs eagerly");
  if (crowded_)
    log::info("memory is short, so the graph is captured anew after each short batch and evaluation");
}

void Stepper::make_room() {
  if (!crowded_ || !replay_) return;
  rank_.synchronize();  // freeing its memory would wait too, but without a deadline
  replay_ = nullptr;
}

StepResult Stepper::retire() {
  const PendingStep& pending = *in_flight_.front();
  in_flight_.pop_front();
  rank_.peers.block_until([&] { return pending.arrived->done(); });

  const std::size_t members = pending.record.members.size();
  StepResult result{pending.record, std::vector<Fault>(members)};
  const auto* verdicts = static_cast<const Verdict*>(pending.verdicts.const_data_ptr());
  for (std::size_t i = 0; i < learners_.size() * members; ++i) {
    const Verdict& verdict = verdicts[i];
    StepRecord::Member& member = result.record.members[i % members];
    member.loss += verdict.loss;
    if (learners_.size() > 1) {
      const std::string& prefix = learners_[i / members]->replica.prefix();
      member.parts.push_back({prefix.substr(0, prefix.rfind('.')) + "_loss", verdict.loss});
    }
    result.flags = {verdict.stop, verdict.save};
    result.unlabelled = verdict.unlabelled && (i == 0 || result.unlabelled);
    if (Fault& fault = result.faults[i % members]; verdict.fault > fault.kind)
      fault = {verdict.fault, verdict.blamed_rank};
  }
  return result;
}

}  // namespace lockstep
