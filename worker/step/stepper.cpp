#include "worker/step/stepper.h"

#include "base/log.h"
#include "base/random.h"
#include "collectives/exchange.h"
#include "worker/device/autocast.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

// cuDNN's tuning, cuBLAS's workspace and NCCL's connections all come on first use, and none can be recorded.
constexpr std::int64_t kStepsBeforeRecording = 3;

void accumulate(at::Tensor& total, const at::Tensor& part) { total = total.defined() ? total + part : part; }

class EagerStep : public Step {
 public:
  EagerStep(const Context& context, const DeviceBatch& batch, const at::Tensor& control)
      : context_(context), batch_(batch), control_(control) {}

  std::int64_t global_size() const override { return batch_.global_size; }

  Cursor cursor() const override { return batch_.cursor; }

  Count count(const std::function<at::Tensor(const Tensors&)>& in) override {
    const at::Tensor own = in(rows_of(batch_.fields, 0, batch_.size));
    if (!own.defined()) return static_cast<double>(batch_.global_size);
    const at::Tensor total = own.to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    context_.activity.enter(Phase::kCollectives);
    context_.peers.all_reduce(buffer_of(total), context_.device.stream());
    context_.peers.wait(context_.device.stream());
    return total.clamp_min(1).to(weight_type(context_.config));
  }

  void update(Learner& learner, const Loss& loss) override {
    learner.reducer.begin();
    const std::int64_t passes =
        micro_batches(context_.config.trainer(), context_.peers.size(), batch_.planned_size);
    // Empty micro-batches come last. They are run only to take part in BatchNorm's collectives.
    const std::int64_t own_passes =
        context_.config.runtime().sync_batchnorm() ? passes : std::min(passes, batch_.size);
    Tensors totals(own_passes > 0 ? learner.replica.members() : 0);
    for (std::int64_t pass = 0; pass < own_passes; ++pass) {
      const Range rows = share_of(batch_.size, passes, pass);
      const Tensors fields = rows_of(batch_.fields, rows.begin, rows.size);
      int member = 0;
      for (int chunk = 0; chunk < learner.replica.vmap_chunks(); ++chunk) {
        // Members share no weight, so the gradient of the sum is each one's own.
        at::Tensor sum;
        for (const at::Tensor& mean : forward(loss, fields, chunk)) {
          accumulate(sum, learner.optimizer.scaled(member, mean));
          accumulate(totals[member++], mean.detach());
        }
        context_.activity.enter(Phase::kBackward);
        learner.reducer.backward(sum, pass + 1 == own_passes);
      }
    }
    const double share =
        batch_.size == 0 ? 0 : static_cast<double>(batch_.size) / static_cast<double>(batch_.global_size);
    learner.reducer.finish(totals, share, control_);
    context_.activity.enter(Phase::kUpdate);
    learner.optimizer.step();
    if (batch_.global_size > 0) learner.replica.update_average();
  }

 private:
  Tensors forward(const Loss& loss, const Tensors& fields, int chunk) const {
    context_.activity.enter(Phase::kForward);
    const Autocast autocast(context_.device.where().type(),
                            context_.config.runtime().mixed_precision_dtype());
    Tensors means;
    for (const LossTerms& terms : loss(fields, chunk)) {
      at::Tensor& mean = means.emplace_back();
      for (const LossTerm& term : terms)
        accumulate(mean, std::visit([&](const auto& count) { return term.sum.div(count); }, term.count));
    }
    return means;
  }

  const Context& context_;
  const DeviceBatch& batch_;
  const at::Tensor& control_;
};

}  // namespace

Stepper::Stepper(const Context& context, Task& task)
    : context_(context),
      task_(task),
      learners_(task.learners()),
      control_(flat_zeros(context, kControlWords, weight_type(context.config))) {
  const std::int64_t asked = context.config.runtime().steps_in_flight();
  ring_.resize(asked > 0 ? asked : context.device.is_gpu() ? 2 : 1);
  const std::int64_t bytes = learners_.front()->optimizer.verdicts().bytes().numel();
  for (PendingStep& pending : ring_) {
    pending.verdicts = tensor_over(context.device.allocate_staging(learners_.size() * bytes),
                                   {std::ssize(learners_), bytes}, at::kByte, at::kCPU);
    pending.arrived = context.device.make_event();
  }
}

void Stepper::launch(const DeviceBatch& batch, const StepRecord& record, ControlFlags flags) {
  if (in_flight() == capacity()) throw std::logic_error("a step must be retired first");
  const bool full = batch.global_size == context_.config.trainer().global_batch_size();
  if (!full) make_room();
  if (full && (full_steps_++ == kStepsBeforeRecording || (crowded_ && !replay_))) try_to_record(batch);

  // All that differs between full steps, apart from the batch, goes to the device here.
  for (Learner* learner : learners_) {
    for (int member = 0; const StepRecord::Member& entry : record.members)
      learner->optimizer.set_learning_rate(member++, entry.lr);
  }
  if (std::exchange(sent_, flags) != flags) {
    control_[kStopWord].fill_(flags.stop);
    control_[kSaveWord].fill_(flags.save);
  }
  context_.device.seed(
      Random(Purpose::kDropout, {context_.config.trainer().seed(), record.step, context_.host.rank()})
          .next());

  if (full && replay_) {
    context_.activity.enter(Phase::kForward);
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

void Stepper::run(const DeviceBatch& batch) {
  EagerStep step(context_, batch, control_);
  task_.train(step);
}

void Stepper::try_to_record(const DeviceBatch& batch) {
  if (!context_.device.can_record() || !context_.config.runtime().cuda_graphs() || !task_.can_replay())
    return;
  context_.synchronize();
  const bool again = std::exchange(crowded_, false);
  // Seeding marks cuDNN's dropout state as stale. A task's own RNN then fails to be captured, where otherwise
  // the graph would keep a buffer that the next eager step frees.
  context_.device.seed(0);
  try {
    together(context_.host,
             [&] { replay_ = context_.device.record([this, batch] { run(batch); }, context_.peers); });
  } catch (const AgreedError& error) {
    replay_ = nullptr;
    // As bad flags, since trainrun would restart anything else into the same failure.
    if (any_rank(context_.host, context_.peers.failed())) {
      throw AgreedError(
          ExitCode::kBadInput,
          fmt::format("{}; that was while capturing a CUDA graph, so try --cuda_graphs=false", error.what()));
    }
    return log::info("steps run eagerly, because they can't be captured as a CUDA graph: {}", error.what());
  }
  crowded_ = any_rank(context_.host, !context_.device.has_room_beside_recording());
  if (again) return;
  log::info("full steps now replay as one CUDA graph; a short batch has other shapes, and runs eagerly");
  if (crowded_)
    log::info("memory is short, so the graph is captured anew after each short batch and evaluation");
}

void Stepper::make_room() {
  if (!crowded_ || !replay_) return;
  context_.synchronize();  // freeing its memory would wait too, but without a deadline
  replay_ = nullptr;
}

StepResult Stepper::retire() {
  const PendingStep& pending = *in_flight_.front();
  in_flight_.pop_front();
  context_.peers.block_until([&] { return pending.arrived->done(); });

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
    if (Fault& fault = result.faults[i % members]; verdict.fault > fault.kind)
      fault = {verdict.fault, verdict.blamed_rank};
  }
  return result;
}

}  // namespace lockstep
