#include "worker/optim/optimizer.h"

#include <ATen/ops/sum.h>

#include <algorithm>
#include <cstddef>

#include "worker/optim/whole_tensors.h"

namespace lockstep {
namespace {

std::size_t state_kinds(const std::vector<ParameterGroup>& groups, const OptimizerSettings& settings) {
  std::size_t kinds = 0;
  for (const ParameterGroup& group : groups)
    kinds = std::max(kinds, settings.rules.at(group.optimizer).state.size());
  return kinds;
}

at::Tensor decay_flags(const ParameterStore& store, const std::vector<std::string>& patterns) {
  const std::set<std::string> exempt = without_decay(store, patterns);
  std::vector<std::byte> flags;
  for (const Slot& slot : store.slots())
    flags.insert(flags.end(), store.members(), exempt.contains(slot.name) ? std::byte{0} : std::byte{1});
  return copy_to_device(flags, at::kCPU).view(at::kBool);
}

std::vector<Hyper> all_hypers(const std::vector<ParameterGroup>& groups) {
  std::vector<Hyper> hypers;
  for (const ParameterGroup& group : groups)
    hypers.insert(hypers.end(), group.hypers.begin(), group.hypers.end());
  return hypers;
}

// Returns, for each tensor, whether its group has a weight decay.
at::Tensor in_decayed_group(const std::vector<ParameterGroup>& groups, std::int64_t tensors) {
  std::vector<std::byte> flags(tensors);
  for (const ParameterGroup& group : groups) {
    for (const std::size_t slot : group.slots) {
      for (std::size_t tensor = slot * group.hypers.size(); const Hyper& hyper : group.hypers)
        flags[tensor++] = hyper.weight_decay > 0 ? std::byte{1} : std::byte{0};
    }
  }
  return copy_to_device(flags, at::kCPU).view(at::kBool);
}

}  // namespace

Optimizer::Optimizer(const ModelSpec& model, const ParameterStore& store, Gradients& gradients,
                     const Rank& rank, const OptimizerSettings& settings)
    : store_(store),
      gradients_(gradients),
      rank_(rank),
      groups_(group_parameters(model, store, settings)),
      clips_(std::ranges::max(groups_[0].hypers, {}, &Hyper::clip_norm).clip_norm > 0),
      state_(gradients.buckets(), rank, gradients.sums().gradients, state_kinds(groups_, settings)),
      blocks_(cut_into_blocks(store.slots(), store.members(), gradients.buckets().measured()),
              rank.device.where()),
      block_squares_(flat_zeros(rank, blocks_.size(), at::kDouble)),
      member_squares_(flat_zeros(rank, store.members(), at::kDouble)),
      steps_(flat_zeros(rank, gradients.sums().used.numel(), at::kLong)),
      first_loss_scale_(settings.first_loss_scale),
      loss_scales_(std::vector(store.members(), first_loss_scale_), rank.device.where()),
      hypers_(all_hypers(groups_), rank.device.where()),
      statuses_(std::vector<StepStatus>(store.members()), rank.device.where()),
      scales_(loss_scales_.field(offsetof(LossScale, scale), at::kDouble)),
      good_steps_(loss_scales_.field(offsetof(LossScale, good_steps), at::kLong)),
      frozen_(hypers_.field(offsetof(Hyper, frozen), at::kBool)),
      rates_(hypers_.field(offsetof(Hyper, lr), at::kDouble).unflatten(0, {-1, store.members()}).t()),
      applied_(statuses_.field(offsetof(StepStatus, apply), at::kBool)),
      last_rates_(store.members()) {
  plan_passes(cut_into_blocks(store.slots(), store.members(), gradients.buckets().local()), settings);
}

// One optimizer's groups share its per-tensor update, which can then spread their work over the ranks.
void Optimizer::plan_passes(const std::vector<Block>& blocks, const OptimizerSettings& settings) {
  const at::Tensor may_decay = decay_flags(store_, settings.no_decay);
  const at::Tensor has_decay = may_decay.logical_and(in_decayed_group(groups_, may_decay.numel()));
  decays_ = may_decay.to(rank_.device.where());
  std::map<std::string, WholeTensors> by_optimizer;
  for (const ParameterGroup& group : groups_) {
    std::vector<Block> of_group;
    std::ranges::copy_if(blocks, std::back_inserter(of_group), [&](const Block& block) {
      return block.length > 0 && std::ranges::binary_search(
                                     group.slots, static_cast<std::size_t>(block.tensor / store_.members()));
    });
    const RuleSettings& rule = settings.rules.at(group.optimizer);
    Pass& pass =
        passes_.emplace_back(rule.kernel, rule.state, DeviceArray<Block>(of_group, rank_.device.where()));
    if (!rule.make_per_tensor_update) continue;
    WholeTensors& tensors =
        by_optimizer
            .try_emplace(group.optimizer, WholeTensors{store_,
                                                       gradients_.buckets(),
                                                       rank_,
                                                       {},
                                                       gradients_.sums().gradients,
                                                       steps_.new_ones(steps_.sizes(), at::kDouble),
                                                       has_decay})
            .first->second;
    tensors.slots.insert(tensors.slots.end(), group.slots.begin(), group.slots.end());
    pass.step_scales = tensors.step_scales;
  }
  for (auto& [optimizer, tensors] : by_optimizer) {
    std::ranges::sort(tensors.slots);
    per_tensor_updates_.push_back(settings.rules.at(optimizer).make_per_tensor_update(tensors));
  }
}

void Optimizer::reset() {
  for (const at::Tensor& zeroed : {steps_, good_steps_, frozen_}) zeroed.zero_();
  for (const at::Tensor& state : state_.kinds()) state.zero_();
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

// Returns partial sums of each member's squared gradient norm, which are the same on every rank.
const at::Tensor& Optimizer::measure_gradients() {
  const at::Tensor& gradients = gradients_.sums().gradients;
  rank_.device.kernels().sum_squares(dtype_of(gradients), gradients.data_ptr(),
                                     {blocks_.data(), blocks_.size()}, block_squares_.data_ptr<double>(),
                                     rank_.device.stream());
  if (!gradients_.buckets().shards_norms()) return block_squares_;
  at::sum_out(member_squares_, block_squares_.view({-1, store_.members()}), 0);
  rank_.all_reduce(member_squares_);
  return member_squares_;
}

void Optimizer::check(const at::Tensor& labelled) {
  const StepSums& sums = gradients_.sums();
  const at::Tensor& squares = clips_ ? measure_gradients() : block_squares_;
  state_.begin_update();
  rank_.device.kernels().check_step(
      {.dtype = dtype_of(sums.gradients),
       .ranks = static_cast<int>(sums.rank_losses.size(0)),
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
       .status = statuses_.data(),
       .members = store_.members(),
       .labelled = labelled.defined() ? labelled.const_data_ptr<bool>() : nullptr,
       .aborted = rank_.peers.abort_flag()},
      rank_.device.stream());
}

void Optimizer::step(const at::Tensor& labelled) {
  check(labelled);
  for (std::size_t group = 0; group < passes_.size(); ++group) update(group, passes_[group].rule);
  for (const PerTensorUpdate& per_tensor_update : per_tensor_updates_) per_tensor_update();
  for (std::size_t group = 0; group < passes_.size(); ++group) {
    if (passes_[group].step_scales.defined()) update(group, Rule::kFollow);
  }
  gradients_.commit_buffers(applied_);
  gradients_.buckets().gather(store_.weights());
}

at::Tensor Optimizer::was_aborted() const {
  return statuses_.field(offsetof(StepStatus, aborted), at::kBool)[0];
}

bool Optimizer::exchanges_within_update() const {
  return gradients_.buckets().sharded() || std::ranges::any_of(passes_, [](const Pass& pass) {
           return leaves_directions(pass.rule) && pass.rule != Rule::kLamb;
         });
}

void Optimizer::update(std::size_t group, Rule rule) const {
  const Pass& pass = passes_[group];
  const StepSums& sums = gradients_.sums();
  const auto state = [&](std::size_t i) {
    return i < pass.state.size() ? state_.kinds()[i].data_ptr() : nullptr;
  };
  rank_.device.kernels().update(
      {.dtype = dtype_of(sums.gradients),
       .rule = rule,
       .blocks = {pass.blocks.data(), pass.blocks.size()},
       .weights = store_.weights().data_ptr(),
       .gradients = sums.gradients.data_ptr(),
       .first = state(0),
       .second = state(1),
       .third = state(2),
       .used = sums.used.data_ptr(),
       .steps = steps_.data_ptr<std::int64_t>(),
       .decays = decays_.data_ptr<bool>(),
       .hyper = hypers_.data() + (group * store_.members()),
       .status = statuses_.data(),
       .members = store_.members(),
       .directions = sums.gradients.data_ptr(),
       .step_scales = pass.step_scales.defined() ? pass.step_scales.data_ptr<double>() : nullptr},
      rank_.device.stream());
}

NamedTensors Optimizer::views_of(std::size_t kind, const at::Tensor& whole, int member) const {
  NamedTensors named;
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    if (kind >= passes_[group].state.size()) continue;
    for (const std::size_t index : groups_[group].slots) {
      const Slot& slot = store_.slots()[index];
      named.push_back({slot.name + "." + passes_[group].state[kind], slot.view_in(whole, member)});
    }
  }
  return named;
}

NamedTensors Optimizer::tensors(int member) const {
  NamedTensors named;
  for (std::int64_t tensor = member; const Slot& slot : store_.slots())
    named.push_back({slot.name + ".step", steps_[std::exchange(tensor, tensor + store_.members())]});
  for (std::size_t kind = sharded_kinds(); kind < state_.kinds().size(); ++kind)
    std::ranges::copy(views_of(kind, state_.kinds()[kind], member), std::back_inserter(named));
  if (first_loss_scale_.mode == LossScale::Mode::kDynamic) {
    named.push_back({"loss_scale", scales_[member]});
    named.push_back({"loss_scale_good_steps", good_steps_[member]});
  }
  return named;
}

void Optimizer::distribute() {
  Tensors whole{steps_, loss_scales_.bytes()};
  if (sharded_kinds() == 0) std::ranges::copy(state_.kinds(), std::back_inserter(whole));
  for (const at::Tensor& tensor : whole) rank_.broadcast(tensor);
}

NamedTensors Optimizer::sharded_tensors(std::size_t kind, int member) const {
  return views_of(kind, state_.whole(), member);
}

}  // namespace lockstep
