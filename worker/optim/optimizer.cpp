#include "worker/optim/optimizer.h"

#include <ATen/ops/sum.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstddef>

#include "base/names.h"

namespace lockstep {
namespace {

// Pairs each of this rank's ranges in `whole` with its part of `shards`.
void for_each_shard(const Buckets& buckets, const at::Tensor& whole, const at::Tensor& shards,
                    const auto& action) {
  std::int64_t at = 0;
  for (const auto [begin, size] : buckets.own())
    action(whole.narrow(0, begin, size), shards.narrow(0, std::exchange(at, at + size), size));
}

at::Tensor decay_flags(const ParameterStore& store, const std::vector<std::string>& patterns,
                       at::Device device) {
  std::vector<std::string> names;
  for (const Slot& slot : store.slots()) names.push_back(slot.name);
  const auto exempt = select_names(names, patterns, "--no_decay", "parameter", store.prefix());
  std::vector<std::byte> flags;
  for (const std::string& name : names)
    flags.insert(flags.end(), store.members(), exempt.contains(name) ? std::byte{0} : std::byte{1});
  return copy_to_device(flags, device).view(at::kBool);
}

}  // namespace

Optimizer::Optimizer(const ParameterStore& store, GradientReducer& reducer, const Rank& rank,
                     const OptimizerSettings& settings)
    : store_(store),
      reducer_(reducer),
      rank_(rank),
      rule_(settings.kernel),
      clips_(std::ranges::max(settings.hypers, {}, &Hyper::clip_norm).clip_norm > 0),
      blocks_(cut_into_blocks(store.slots(), store.members(), reducer.buckets().own()), rank.device.where()),
      block_squares_(flat_zeros(rank, blocks_.size(), at::kDouble)),
      member_squares_(flat_zeros(rank, store.members(), at::kDouble)),
      steps_(flat_zeros(rank, reducer.sums().used.numel(), at::kLong)),
      decays_(decay_flags(store, settings.no_decay, rank.device.where())),
      first_loss_scale_(settings.first_loss_scale),
      loss_scales_(std::vector(store.members(), first_loss_scale_), rank.device.where()),
      hypers_(settings.hypers, rank.device.where()),
      verdicts_(std::vector<Verdict>(store.members()), rank.device.where()),
      scales_(loss_scales_.field(offsetof(LossScale, scale), at::kDouble)),
      good_steps_(loss_scales_.field(offsetof(LossScale, good_steps), at::kLong)),
      frozen_(hypers_.field(offsetof(Hyper, frozen), at::kBool)),
      rates_(hypers_.field(offsetof(Hyper, lr), at::kDouble)),
      applied_(verdicts_.field(offsetof(Verdict, apply), at::kBool)),
      last_rates_(store.members()) {
  const at::Tensor& weights = store.weights();
  const bool sharded = reducer.buckets().sharded();
  for (const std::string& name : settings.state)
    state_.push_back({name, weights.new_zeros({weights.numel() / (sharded ? rank.peers.size() : 1)})});
}

// Made late, when it can take the place of a step's activations.
void Optimizer::make_snapshots() const {
  if (!reducer_.buckets().sharded() || rank_.host.rank() != 0) return;
  const at::Tensor& weights = store_.weights();
  while (snapshots_.size() < state_.size())
    snapshots_.push_back(at::zeros({weights.numel()}, weights.scalar_type()));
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
  rank_.device.kernels().sum_squares(dtype_of(gradients), gradients.data_ptr(),
                                     {blocks_.data(), blocks_.size()}, block_squares_.data_ptr<double>(),
                                     rank_.device.stream());
  if (!reducer_.buckets().sharded()) return block_squares_;
  at::sum_out(member_squares_, block_squares_.view({-1, store_.members()}), 0);
  rank_.all_reduce(member_squares_);
  return member_squares_;
}

void Optimizer::step(const at::Tensor& labelled) {
  const GradientReducer::Sums& sums = reducer_.sums();
  const Dtype dtype = dtype_of(sums.gradients);
  const at::Tensor& squares = clips_ ? measure_gradients() : block_squares_;
  const auto state = [this](std::size_t i) {
    return i < state_.size() ? state_[i].tensor.data_ptr() : nullptr;
  };
  const UpdateKernels kernels = rank_.device.kernels();

  kernels.decide({.dtype = dtype,
                  .ranks = rank_.peers.size(),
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
                  .members = store_.members(),
                  .labelled = labelled.defined() ? labelled.const_data_ptr<bool>() : nullptr},
                 rank_.device.stream());
  kernels.update({.dtype = dtype,
                  .rule = rule_,
                  .blocks = {blocks_.data(), blocks_.size()},
                  .weights = store_.weights().data_ptr(),
                  .gradients = sums.gradients.data_ptr(),
                  .first = state(0),
                  .second = state(1),
                  .third = state(2),
                  .used = sums.used.data_ptr(),
                  .steps = steps_.data_ptr<std::int64_t>(),
                  .decays = decays_.data_ptr<bool>(),
                  .hyper = hypers_.data(),
                  .verdict = verdicts_.data(),
                  .members = store_.members()},
                 rank_.device.stream());
  reducer_.commit_buffers(applied_);
  reducer_.buckets().gather(store_.weights());
}

NamedTensors Optimizer::tensors(int member) const {
  make_snapshots();
  NamedTensors named;
  for (std::int64_t i = member; const Slot& slot : store_.slots()) {
    named.push_back({slot.name + ".step", steps_[std::exchange(i, i + store_.members())]});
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
  make_snapshots();
  const at::Tensor& whole = reducer_.sums().gradients;
  for (std::size_t s = 0; s < state_.size(); ++s) {
    for_each_shard(reducer_.buckets(), whole, state_[s].tensor,
                   [](const at::Tensor& place, const at::Tensor& shard) { place.copy_(shard); });
    reducer_.buckets().gather(whole);
    rank_.synchronize();
    if (!snapshots_.empty()) snapshots_[s].copy_(whole);
  }
}

void Optimizer::distribute() {
  const auto broadcast = [this](const at::Tensor& tensor) {
    rank_.peers.broadcast(buffer_of(tensor), 0, rank_.device.stream());
    rank_.peers.wait(rank_.device.stream());
  };
  broadcast(steps_);
  broadcast(loss_scales_.bytes());
  const at::Tensor& whole = reducer_.sums().gradients;
  for (std::size_t s = 0; s < state_.size(); ++s) {
    if (!reducer_.buckets().sharded()) {
      broadcast(state_[s].tensor);
      continue;
    }
    whole.zero_();  // the state of a new run, which has no snapshots
    if (!snapshots_.empty()) whole.copy_(snapshots_[s]);
    broadcast(whole);
    for_each_shard(reducer_.buckets(), whole, state_[s].tensor,
                   [](const at::Tensor& place, const at::Tensor& shard) { shard.copy_(place); });
  }
}

}  // namespace lockstep
