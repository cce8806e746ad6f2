#include "worker/optim/optimizer.h"

#include <ATen/ops/sum.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstddef>

#include "base/names.h"
#include "base/text.h"
#include "proto/members.h"

namespace lockstep {
namespace {

constexpr double kFirstDynamicScale = 65536;

Rule rule_of(const TrainerConfig& config) {
  if (config.optimizer() == "adadelta") return Rule::kAdadelta;
  if (config.optimizer() != "sgd") return config.amsgrad() ? Rule::kAmsgrad : Rule::kAdam;
  if (std::ranges::max(config.momentum()) == 0) return Rule::kSgd;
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

std::vector<Hyper> hypers_of(const TrainerConfig& config, int members) {
  const double default_eps = config.optimizer() == "adadelta" ? 1e-6 : 1e-8;
  std::vector<Hyper> hypers(members);
  for (int member = 0; member < members; ++member) {
    hypers[member] = {
        .lr = 0,
        .momentum = member_value(config.momentum(), member),
        .beta1 = member_value(config.beta1(), member),
        .beta2 = member_value(config.beta2(), member),
        .rho = member_value(config.rho(), member),
        .eps = config.eps().empty() ? default_eps : member_value(config.eps(), member),
        .weight_decay = member_value(config.weight_decay(), member),
        .clip_norm = member_value(config.clip_norm(), member),
        .loss_upper_bound = config.loss_upper_bound(),
        .decoupled_decay = config.optimizer() == "adamw",
    };
  }
  return hypers;
}

LossScale loss_scale_of(const RuntimeConfig& runtime) {
  if (runtime.mixed_precision_dtype() != "float16") return {1, 0, LossScale::Mode::kOff};
  if (const auto fixed = parse_number<double>(runtime.loss_scale()))
    return {*fixed, 0, LossScale::Mode::kFixed};
  return {kFirstDynamicScale, 0, LossScale::Mode::kDynamic};
}

// Pairs each of this rank's ranges in `whole` with its part of `shards`.
void for_each_shard(const Buckets& buckets, const at::Tensor& whole, const at::Tensor& shards,
                    const auto& action) {
  std::int64_t at = 0;
  for (const auto [begin, size] : buckets.own())
    action(whole.narrow(0, begin, size), shards.narrow(0, std::exchange(at, at + size), size));
}

at::Tensor decay_flags(const Replica& replica, const Context& context) {
  std::vector<std::string> names;
  for (const Slot& slot : replica.slots()) names.push_back(slot.name);
  const auto& patterns = context.config.trainer().no_decay();
  const auto exempt =
      select_names(names, {patterns.begin(), patterns.end()}, "--no_decay", "parameter", replica.prefix());
  std::vector<std::byte> flags;
  for (const std::string& name : names)
    flags.insert(flags.end(), replica.members(), exempt.contains(name) ? std::byte{0} : std::byte{1});
  return copy_to_device(flags, context.device.where()).view(at::kBool);
}

}  // namespace

Optimizer::Optimizer(const Replica& replica, GradientReducer& reducer, const Context& context)
    : replica_(replica),
      reducer_(reducer),
      context_(context),
      rule_(rule_of(context.config.trainer())),
      blocks_(cut_into_blocks(replica.slots(), replica.members(), reducer.buckets().own()),
              context.device.where()),
      block_squares_(flat_zeros(context, blocks_.size(), at::kDouble)),
      member_squares_(flat_zeros(context, replica.members(), at::kDouble)),
      steps_(flat_zeros(context, reducer.sums().used.numel(), at::kLong)),
      decays_(decay_flags(replica, context)),
      first_loss_scale_(loss_scale_of(context.config.runtime())),
      loss_scales_(std::vector(replica.members(), first_loss_scale_), context.device.where()),
      hypers_(hypers_of(context.config.trainer(), replica.members()), context.device.where()),
      verdicts_(std::vector<Verdict>(replica.members()), context.device.where()),
      scales_(loss_scales_.field(offsetof(LossScale, scale), at::kDouble)),
      good_steps_(loss_scales_.field(offsetof(LossScale, good_steps), at::kLong)),
      frozen_(hypers_.field(offsetof(Hyper, frozen), at::kBool)),
      rates_(hypers_.field(offsetof(Hyper, lr), at::kDouble)),
      applied_(verdicts_.field(offsetof(Verdict, apply), at::kBool)),
      last_rates_(replica.members()) {
  const at::Tensor& weights = replica.weights();
  const bool sharded = reducer.buckets().sharded();
  for (const std::string& name : state_names(rule_)) {
    state_.push_back({name, weights.new_zeros({weights.numel() / (sharded ? context.peers.size() : 1)})});
    if (sharded && context.host.rank() == 0)
      snapshots_.push_back(at::zeros({weights.numel()}, weights.scalar_type()));
  }
}

void Optimizer::reset() {
  for (const at::Tensor& zeroed : {steps_, good_steps_, frozen_}) zeroed.zero_();
  for (const NamedTensor& state : state_) state.tensor.zero_();
  for (const at::Tensor& snapshot : snapshots_) snapshot.zero_();
  scales_.fill_(first_loss_scale_.scale);
}

void Optimizer::freeze(int member) { frozen_[member].fill_(true); }

void Optimizer::set_learning_rate(int member, double rate) {
  if (std::exchange(last_rates_[member], rate) != rate) rates_[member].fill_(rate);
}

at::Tensor Optimizer::scaled(int member, const at::Tensor& loss) const {
  return first_loss_scale_.mode == LossScale::Mode::kOff ? loss
                                                         : loss * scales_[member].to(loss.scalar_type());
}

// Parts of each member's squared norm, the same on every rank.
const at::Tensor& Optimizer::measure_gradients() {
  const at::Tensor& gradients = reducer_.sums().gradients;
  context_.device.kernels().sum_squares(dtype_of(gradients), gradients.data_ptr(),
                                        {blocks_.data(), blocks_.size()}, block_squares_.data_ptr<double>(),
                                        context_.device.stream());
  if (!reducer_.buckets().sharded()) return block_squares_;
  at::sum_out(member_squares_, block_squares_.view({-1, replica_.members()}), 0);
  context_.peers.all_reduce(buffer_of(member_squares_), context_.device.stream());
  context_.peers.wait(context_.device.stream());
  return member_squares_;
}

void Optimizer::step() {
  const GradientReducer::Sums& sums = reducer_.sums();
  const Dtype dtype = dtype_of(sums.gradients);
  const at::Tensor& squares =
      std::ranges::max(context_.config.trainer().clip_norm()) > 0 ? measure_gradients() : block_squares_;
  const auto state = [this](std::size_t i) {
    return i < state_.size() ? state_[i].tensor.data_ptr() : nullptr;
  };
  const UpdateKernels kernels = context_.device.kernels();

  kernels.decide({.dtype = dtype,
                  .ranks = context_.peers.size(),
                  .rank_losses = sums.rank_losses.data_ptr(),
                  .rank_squares = sums.rank_squares.data_ptr(),
                  .control = sums.control.data_ptr(),
                  .block_squares = squares.data_ptr<double>(),
                  .block_count = squares.numel(),
                  .tensor_count = steps_.numel(),
                  .used = sums.used.data_ptr(),
                  .steps = steps_.data_ptr<std::int64_t>(),
                  .hyper = hypers_.data(),
                  .loss_scale = loss_scales_.data(),
                  .verdict = verdicts_.data(),
                  .members = replica_.members()},
                 context_.device.stream());
  kernels.update({.dtype = dtype,
                  .rule = rule_,
                  .blocks = {blocks_.data(), blocks_.size()},
                  .weights = replica_.weights().data_ptr(),
                  .gradients = sums.gradients.data_ptr(),
                  .first = state(0),
                  .second = state(1),
                  .third = state(2),
                  .used = sums.used.data_ptr(),
                  .steps = steps_.data_ptr<std::int64_t>(),
                  .decays = decays_.data_ptr<bool>(),
                  .hyper = hypers_.data(),
                  .verdict = verdicts_.data(),
                  .members = replica_.members()},
                 context_.device.stream());
  reducer_.commit_buffers(applied_);
  reducer_.buckets().gather(replica_.weights());
}

NamedTensors Optimizer::tensors(int member) const {
  NamedTensors named;
  for (std::int64_t i = member; const Slot& slot : replica_.slots()) {
    named.push_back({slot.name + ".step", steps_[std::exchange(i, i + replica_.members())]});
    for (std::size_t s = 0; s < state_.size(); ++s)
      named.push_back({slot.name + "." + state_[s].name,
                       slot.view_in(snapshots_.empty() ? state_[s].tensor : snapshots_[s], member)});
  }
  if (first_loss_scale_.mode == LossScale::Mode::kDynamic) {
    named.push_back({"loss_scale", scales_[member]});
    named.push_back({"loss_scale_good_steps", good_steps_[member]});
  }
  return named;
}

// Between steps the gradients' memory is free, and has the layout of a whole state.
void Optimizer::collect() {
  if (!reducer_.buckets().sharded()) return;
  const at::Tensor& whole = reducer_.sums().gradients;
  for (std::size_t s = 0; s < state_.size(); ++s) {
    for_each_shard(reducer_.buckets(), whole, state_[s].tensor,
                   [](const at::Tensor& place, const at::Tensor& shard) { place.copy_(shard); });
    reducer_.buckets().gather(whole);
    context_.synchronize();
    if (!snapshots_.empty()) snapshots_[s].copy_(whole);
  }
}

void Optimizer::distribute() {
  const auto broadcast = [this](const at::Tensor& tensor) {
    context_.peers.broadcast(buffer_of(tensor), 0, context_.device.stream());
    context_.peers.wait(context_.device.stream());
  };
  broadcast(steps_);
  broadcast(loss_scales_.bytes());
  const at::Tensor& whole = reducer_.sums().gradients;
  for (std::size_t s = 0; s < state_.size(); ++s) {
    if (!reducer_.buckets().sharded()) {
      broadcast(state_[s].tensor);
      continue;
    }
    if (!snapshots_.empty()) whole.copy_(snapshots_[s]);
    broadcast(whole);
    for_each_shard(reducer_.buckets(), whole, state_[s].tensor,
                   [](const at::Tensor& place, const at::Tensor& shard) { shard.copy_(place); });
  }
}

}  // namespace lockstep
