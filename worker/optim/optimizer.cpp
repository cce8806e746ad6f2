#include "worker/optim/optimizer.h"

#include <cstddef>

#include "base/text.h"

namespace lockstep {
namespace {

constexpr double kFirstDynamicScale = 65536;

Rule rule_of(const TrainerConfig& config) {
  if (config.optimizer() == "adadelta") return Rule::kAdadelta;
  if (config.optimizer() != "sgd") return config.amsgrad() ? Rule::kAmsgrad : Rule::kAdam;
  if (config.momentum(0) == 0) return Rule::kSgd;
  return config.nesterov() ? Rule::kNesterov : Rule::kMomentum;
}

std::vector<std::string> state_names(Rule rule) {
  switch (rule) {
    case Rule::kSgd: return {};
    case Rule::kAdam: return {"exp_avg", "exp_avg_sq"};
    case Rule::kAmsgrad: return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    case Rule::kAdadelta: return {"square_avg", "acc_delta"};
    default: return {"momentum_buffer"};
  }
}

Hyper hyper_of(const TrainerConfig& config) {
  const double default_eps = config.optimizer() == "adadelta" ? 1e-6 : 1e-8;
  return {
      .lr = 0,
      .momentum = config.momentum(0),
      .beta1 = config.beta1(0),
      .beta2 = config.beta2(0),
      .rho = config.rho(0),
      .eps = config.eps().empty() ? default_eps : config.eps(0),
      .weight_decay = config.weight_decay(0),
      .clip_norm = config.clip_norm(0),
      .loss_upper_bound = config.loss_upper_bound(),
      .decoupled_decay = config.optimizer() == "adamw",
  };
}

LossScale loss_scale_of(const RuntimeConfig& runtime) {
  if (runtime.mixed_precision_dtype() != "float16") return {1, 0, LossScale::Mode::kOff};
  if (const auto fixed = parse_number<double>(runtime.loss_scale()))
    return {*fixed, 0, LossScale::Mode::kFixed};
  return {kFirstDynamicScale, 0, LossScale::Mode::kDynamic};
}

at::Tensor decay_flags(const Replica& replica, const Context& context) {
  std::vector<std::string> names;
  for (const Slot& slot : replica.slots()) names.push_back(slot.name);
  std::vector<std::byte> flags;
  for (const bool exempt : select_by_patterns(names, context.config.trainer().no_decay(), "--no_decay")) {
    flags.push_back(exempt ? std::byte{0} : std::byte{1});
  }
  return copy_to_device(flags, context.device.where()).view(at::kBool);
}

}  // namespace

Optimizer::Optimizer(const Replica& replica, const Context& context)
    : replica_(replica),
      context_(context),
      rule_(rule_of(context.config.trainer())),
      steps_(flat_zeros(context, std::ssize(replica.slots()), at::kLong)),
      decays_(decay_flags(replica, context)),
      first_loss_scale_(loss_scale_of(context.config.runtime())),
      loss_scale_(first_loss_scale_, context.device.where()),
      hyper_(hyper_of(context.config.trainer()), context.device.where()),
      verdict_(Verdict{}, context.device.where()),
      scale_(loss_scale_.member(offsetof(LossScale, scale), at::kDouble)),
      good_steps_(loss_scale_.member(offsetof(LossScale, good_steps), at::kLong)),
      rate_(hyper_.member(offsetof(Hyper, lr), at::kDouble)) {
  for (const std::string& name : state_names(rule_)) {
    state_.push_back({name, flat_zeros(context, replica.weights().numel(), replica.weights().scalar_type())});
  }
}

void Optimizer::reset() {
  for (const at::Tensor& buffer : flat_buffers()) buffer.zero_();
  scale_.fill_(first_loss_scale_.scale);
}

void Optimizer::set_learning_rate(double rate) {
  if (std::exchange(last_rate_, rate) != rate) rate_.fill_(rate);
}

at::Tensor Optimizer::scaled(const at::Tensor& loss) const {
  return first_loss_scale_.mode == LossScale::Mode::kOff ? loss : loss * scale_.to(loss.scalar_type());
}

void Optimizer::step(GradientReducer& reducer) {
  const GradientReducer::Sums& sums = reducer.sums();
  const bool wide = sums.gradients.scalar_type() == at::kDouble;
  const bool clipping = context_.config.trainer().clip_norm(0) > 0;
  const auto state = [this](std::size_t i) {
    return i < state_.size() ? state_[i].tensor.data_ptr() : nullptr;
  };
  const UpdateKernels kernels = context_.device.kernels();

  kernels.decide({.wide = wide,
                  .ranks = context_.peers.size(),
                  .rank_losses = sums.rank_losses.data_ptr(),
                  .rank_squares = sums.rank_squares.data_ptr(),
                  .control = sums.control.data_ptr(),
                  .block_squares = clipping ? reducer.measure_blocks().data_ptr<double>() : nullptr,
                  .block_count = reducer.blocks().count,
                  .tensor_count = steps_.numel(),
                  .used = sums.used.data_ptr(),
                  .steps = steps_.data_ptr<std::int64_t>(),
                  .hyper = hyper_.data(),
                  .loss_scale = loss_scale_.data(),
                  .verdict = verdict_.data()},
                 context_.device.stream());
  kernels.update({.wide = wide,
                  .rule = rule_,
                  .blocks = reducer.blocks(),
                  .weights = replica_.weights().data_ptr(),
                  .gradients = sums.gradients.data_ptr(),
                  .first = state(0),
                  .second = state(1),
                  .third = state(2),
                  .used = sums.used.data_ptr(),
                  .steps = steps_.data_ptr<std::int64_t>(),
                  .decays = decays_.data_ptr<bool>(),
                  .hyper = hyper_.data(),
                  .verdict = verdict_.data()},
                 context_.device.stream());
  reducer.commit_buffers(verdict_.member(offsetof(Verdict, apply), at::kBool));
}

NamedTensors Optimizer::tensors() const {
  NamedTensors named;
  for (std::int64_t i = 0; const Slot& slot : replica_.slots()) {
    named.push_back({slot.name + ".step", steps_[i++]});
    for (const auto& [name, flat] : state_) named.push_back({slot.name + "." + name, slot.view_in(flat)});
  }
  if (first_loss_scale_.mode == LossScale::Mode::kDynamic) {
    named.push_back({"loss_scale", scale_});
    named.push_back({"loss_scale_good_steps", good_steps_});
  }
  return named;
}

Tensors Optimizer::flat_buffers() const {
  Tensors buffers{steps_, scale_, good_steps_};
  for (const NamedTensor& state : state_) buffers.push_back(state.tensor);
  return buffers;
}

}  // namespace lockstep
