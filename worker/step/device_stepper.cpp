#include "worker/step/device_stepper.h"

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "collectives/exchange.h"
#include "worker/data/attention_mask.h"

namespace lockstep {
namespace {

// cuDNN's tuning, cuBLAS's workspace and NCCL's connections all come on first use, and none can be captured.
constexpr std::int64_t kStepsBeforeCapture = 3;
// After this many misses, the CUDA graph is taken to be of a rare form, and is captured again.
constexpr std::int64_t kMostMissesInARow = 8;
constexpr Seconds kDrainPoll{0.001};

// Returns whether most of the data set's full batches have one form, while some may have another.
bool has_a_usual_form(const Dataset& dataset) {
  const std::vector<Field> fields = dataset.fields();
  return !dataset.shapes_vary() &&
         (is_ragged(fields) || std::ranges::count(fields, kAttentionMaskField, &Field::name) > 0);
}

}  // namespace

DeviceStepper::DeviceStepper(const Rank& rank, StepSettings settings, Task& task,
                             std::unique_ptr<Feeder> feeder, bool logs_memory)
    : rank_(rank),
      settings_(std::move(settings)),
      task_(task),
      learners_(task.learners()),
      feeder_(std::move(feeder)),
      logs_memory_(logs_memory),
      control_(flat_zeros(rank, kControlWords, learners_.front()->store.weights().scalar_type())),
      updates_launched_(updates_begun(learners_)),
      forms_may_differ_(rank.device.can_capture() && has_a_usual_form(task.dataset(Split::kTrain))) {
  const std::int64_t asked = settings_.steps_in_flight;
  ring_.resize(asked > 0 ? asked : rank.device.is_gpu() ? 2 : 1);
  const std::int64_t bytes = learners_.front()->optimizer.statuses().bytes().numel();
  for (PendingStep& pending : ring_) {
    pending.statuses = tensor_over(rank.device.allocate_staging(learners_.size() * bytes),
                                   {std::ssize(learners_), bytes}, at::kByte, at::kCPU);
    pending.arrived = rank.device.make_event();
  }
}

BatchExtent DeviceStepper::take_batch() {
  const std::int64_t skipped_before = feeder_->skipped();
  slices_ = feeder_->next_slices();
  const DeviceBatch& batch = slices_.front();
  return {batch.cursor, batch.next, batch.positions, batch.global_size, feeder_->skipped() - skipped_before};
}

void DeviceStepper::launch(const StepRecord& record, ControlFlags flags) {
  // A step without samples still carries the ranks' control flags.
  for (DeviceBatch& slice : slices_) {
    if (record.samples == 0 && slice.global_size > 0)
      slice = {.fields = slice.fields.rows(0, 0), .cursor = slice.cursor};
  }
  // Only a real step shows what the activations take.
  const auto watching_memory = std::exchange(logs_memory_, false) ? logging_memory : explaining_memory;
  watching_memory(rank_.device, learners_, [&] { launch_slices(record, flags); });
  slices_.clear();
}

void DeviceStepper::launch_slices(const StepRecord& record, ControlFlags flags) {
  const DeviceBatch& batch = slices_.front();
  if (in_flight() == capacity()) throw std::logic_error("a step must be retired first");
  const bool full = batch.global_size == settings_.batches.global_batch;
  for (Learner* learner : learners_) learner->begin_step(rank_.peers, full);
  const bool usual = full && fits_graph(batch);
  if (full) misses_in_a_row_ = usual ? 0 : misses_in_a_row_ + 1;
  if (graph_ && misses_in_a_row_ == kMostMissesInARow) {
    drop_graph();
    full_steps_ = kStepsBeforeCapture;
  }
  if (usual) {
    const bool dropped = low_memory_ && !graph_;
    if (full_steps_ == kStepsBeforeCapture || dropped) try_to_capture(batch);
    ++full_steps_;
  } else {
    make_room(/*may_outgrow_a_step=*/false);
  }

  send_step_values(record, flags);
  if (usual && graph_) {
    rank_.activity.enter(Phase::kForward);
    graph_();
  } else {
    run(slices_);
  }

  PendingStep& pending = ring_[launched_++ % capacity()];
  for (std::int64_t i = 0; const Learner* learner : learners_) {
    pending.statuses[i++].copy_(learner->optimizer.statuses().bytes(), /*non_blocking=*/true);
  }
  pending.arrived->record();
  pending.record = record;
  in_flight_.push_back(&pending);
  updates_launched_ = updates_begun(learners_);
}

std::span<const StepStatus> DeviceStepper::PendingStep::arrived_statuses() const {
  return {static_cast<const StepStatus*>(statuses.const_data_ptr()), statuses.nbytes() / sizeof(StepStatus)};
}

bool DeviceStepper::PendingStep::was_aborted() const {
  return std::ranges::any_of(arrived_statuses(), &StepStatus::aborted);
}

void DeviceStepper::undo_unfinished_steps() {
  if (!try_to_undo()) throw failure("{}", kHalfApplied);
  if (!task_.statefuls().empty())
    throw failure("the step that was cut short may have changed the task's state");
}

bool DeviceStepper::try_to_undo() {
  if (updates_begun(learners_) != updates_launched_) return false;
  for (Learner* learner : learners_) learner->gradients.roll_back_buffers();
  if (rank_.peers.abort_flag() == nullptr) return true;
  if (std::ranges::any_of(learners_, &Optimizer::exchanges_within_update, &Learner::optimizer)) return false;

  // The abort lets the device run to the end of its queue. If it does not, the watchdog ends the process.
  rank_.peers.give_up();
  const auto drained = rank_.device.make_event();
  for (drained->record(); !drained->done();) std::this_thread::sleep_for(kDrainPoll);
  graph_ = nullptr;  // NCCL's abort does not end while a CUDA graph refers to the communicator.
  for (; !in_flight_.empty() && in_flight_.back()->was_aborted(); in_flight_.pop_back()) {
    if (!std::ranges::all_of(in_flight_.back()->arrived_statuses(), &StepStatus::aborted)) return false;
  }
  return true;
}

// NCCL needs a collective to be replayed on all ranks or on none, so the ranks decide together.
bool DeviceStepper::fits_graph(const DeviceBatch& batch) const {
  return !forms_may_differ_ || !any_rank(rank_.host, batch.form == DeviceBatch::Form::kIrregular ||
                                                         (graph_ && batch.form != captured_form_));
}

// All that differs between full steps, apart from the batch and the rates, goes to the device here.
void DeviceStepper::send_step_values(const StepRecord& record, ControlFlags flags) {
  if (flags != sent_) {
    control_[kStopWord].fill_(flags.stop);
    control_[kSaveWord].fill_(flags.save);
    sent_ = flags;
  }
  step_ = record.step;
  rank_.device.seed(noise_seed(settings_, step_, rank_.host.rank()));
}

void DeviceStepper::run(std::span<const DeviceBatch> slices) {
  run_eagerly(rank_, settings_, task_, {step_, slices, control_});
}

void DeviceStepper::try_to_capture(const DeviceBatch& batch) {
  if (!rank_.device.can_capture() || !settings_.cuda_graphs || !is_replayable(task_)) return;
  if (settings_.virtual_ranks > 0)
    return log::info(
        "steps run eagerly, and not as a CUDA graph, because each virtual rank has its own seed");
  if (task_.dataset(Split::kTrain).shapes_vary())
    return log::info("steps run eagerly, and not as a CUDA graph, because the batches' shapes vary");
  rank_.synchronize();
  const bool again = std::exchange(low_memory_, false);
  // Seeding marks cuDNN's dropout state as stale. A task's own RNN then fails to be captured, where otherwise
  // the graph would keep a buffer that the next eager step frees.
  rank_.device.seed(0);
  try {
    together(rank_.host,
             [&] { graph_ = rank_.device.capture([this, batch] { run({&batch, 1}); }, rank_.peers); });
  } catch (const AgreedError& error) {
    graph_ = nullptr;
    // The error counts as bad input, since trainrun would restart any other into the same failure.
    if (any_rank(rank_.host, rank_.peers.failed())) {
      throw AgreedError(
          ExitCode::kBadInput,
          fmt::format("{}; that was while capturing a CUDA graph, so try --cuda_graphs=false", error.what()));
    }
    return log::info("steps run eagerly, because they can't be captured as a CUDA graph: {}", error.what());
  }
  captured_form_ = batch.form;
  low_memory_ = any_rank(rank_.host, !rank_.device.has_room_beside_graph());
  if (again) return;
  log::info("full steps now replay as one CUDA graph; a batch of other shapes runs eagerly");
  if (low_memory_)
    log::info("memory is short, so the graph is captured anew after each short batch and evaluation");
}

void DeviceStepper::make_room(bool may_outgrow_a_step) {
  low_memory_ = low_memory_ || (graph_ && may_outgrow_a_step);
  if (low_memory_ && graph_) drop_graph();
}

void DeviceStepper::drop_graph() {
  rank_.synchronize();  // Freeing the graph's memory would wait too, but without a deadline.
  graph_ = nullptr;
}

StepResult DeviceStepper::retire() {
  const PendingStep& pending = *in_flight_.front();
  // A finished step skips the wait, so that it can be retired after the communicator has failed.
  if (!pending.arrived->done()) rank_.peers.block_until([&] { return pending.arrived->done(); });
  if (pending.was_aborted())
    throw Error(ExitCode::kRankLost, fmt::format("{} was aborted", rank_.peers.name()));
  in_flight_.pop_front();

  const std::size_t members = pending.record.members.size();
  StepResult result{pending.record, std::vector<Fault>(members)};
  const std::span statuses = pending.arrived_statuses();
  for (std::size_t i = 0; i < learners_.size() * members; ++i) {
    const StepStatus& status = statuses[i];
    StepRecord::Member& member = result.record.members[i % members];
    member.loss += status.loss;
    if (learners_.size() > 1) {
      const std::string& prefix = learners_[i / members]->store.prefix();
      member.parts.push_back({prefix.substr(0, prefix.rfind('.')) + "_loss", status.loss});
    }
    result.flags = {status.stop, status.save};
    result.unlabelled = status.unlabelled && (i == 0 || result.unlabelled);
    if (Fault& fault = result.faults[i % members]; status.fault > fault.kind)
      fault = {status.fault, Slices(rank_.host, settings_.virtual_ranks).rank_of(status.blamed_rank)};
  }
  return result;
}

}  // namespace lockstep
