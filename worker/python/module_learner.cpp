#include "worker/python/module_learner.h"

#include "base/text.h"
#include "worker/step/graph_learner.h"

namespace lockstep {
namespace {

// Backward is expected to go through a module's parameters from the last to the first.
ModelSpec model_of(const ModuleSpec& module) {
  ModelSpec model{.external = module.external};
  for (const auto& [names, by_member] : module.parameters) {
    model.tensors.push_back({.name = names.front(),
                             .shape = dense_and_real(by_member.front().variable_data()).sizes().vec(),
                             .role = TensorSpec::Role::kParameter,
                             .aliases = {names.begin() + 1, names.end()},
                             .adopted = by_member});
    model.backward_order.insert(model.backward_order.begin(), names.front());
  }
  return model;
}

}  // namespace

const std::vector<std::string>& learner_flags() {
  static const std::vector<std::string> flags = split(
      "optimizer lr momentum nesterov beta1 beta2 amsgrad rho eps weight_decay no_decay clip_norm "
      "param_groups "
      "adjust_lr_fn lr_scheduler_type warmup_steps warmup_epochs warmup_ratio step_size gamma decay_steps "
      "end_lr "
      "power lr_scheduler_divisor lr_scheduler_divide_every_n_epochs decay_ratio decay_type div_factor "
      "final_div_factor",
      " ");
  return flags;
}

std::unique_ptr<ModuleLearner> ModuleLearner::make(const Context& context, const ModuleSpec& module) {
  const auto config = std::make_shared<Config>(context.config);
  for (const std::string& flag : learner_flags()) find_setting(flag).copy(module.settings.values, *config);
  if (config->trainer().lr().empty()) find_setting("lr").copy(context.config, *config);

  LearnerSetup setup = learner_setup({*config, context.registry, context.rank});  // NOLINT(*-slicing)
  setup.store.vmapped = setup.store.channels_last = false;
  setup.store.freeze.clear();  // Python has applied these patterns.
  setup.store.slices_at_once = std::min(setup.store.slices_at_once, 1);
  if (module.has_torch_optimizer) setup.buckets.sharding = BucketSettings::Sharding::kOff;
  return std::make_unique<ModuleLearner>(model_of(module), setup, module, config);
}

ModuleLearner::ModuleLearner(const ModelSpec& model, const LearnerSetup& setup, const ModuleSpec& module,
                             std::shared_ptr<const Config> config)
    : Learner(model, setup, module.prefix),
      rank_(setup.rank),
      config_(std::move(config)),
      has_torch_optimizer_(module.has_torch_optimizer) {
  schedule = {config_, &config_->trainer()};
}

void ModuleLearner::scale_gradients(int member, double factor) const {
  if (factor == 1) return;
  if (store.members() == 1) {
    gradients.sums().gradients.mul_(factor);
  } else {
    for (const Slot& slot : store.slots()) slot.view_in(gradients.sums().gradients, member).mul_(factor);
  }
}

std::vector<StepStatus> ModuleLearner::update(const at::Tensor& losses, const at::Tensor& labelled) {
  rank_.activity.enter(Phase::kUpdate);
  gradients.sums().rank_losses.copy_(losses);
  store.adopted().pull();
  if (has_torch_optimizer_) {
    optimizer.check(labelled);
  } else {
    optimizer.step(labelled);
    store.adopted().push();
  }
  if (rank_.device.is_gpu()) rank_.synchronize();
  const at::Tensor bytes = optimizer.statuses().bytes().cpu();
  const auto* statuses = static_cast<const StepStatus*>(bytes.const_data_ptr());
  if (statuses->aborted) throw Error(ExitCode::kRankLost, fmt::format("{} was aborted", rank_.peers.name()));
  return {statuses, statuses + store.members()};
}

std::vector<std::pair<at::Tensor, at::Tensor>> ModuleLearner::summed_gradients(int member) const {
  const at::Tensor used = gradients.sums().used.select(1, member).gt(0).cpu().contiguous();
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const Slot& slot : store.slots()) {
    const bool is_used = used.const_data_ptr<bool>()[pairs.size()];
    pairs.emplace_back(store.leaves(pairs.size())[member].parameter,
                       is_used ? slot.view_in(gradients.sums().gradients, member) : at::Tensor());
  }
  return pairs;
}

// The gradients' buffer is free between updates.
void ModuleLearner::swap_average() {
  if (!average) return;
  store.adopted().pull();
  const at::Tensor& scratch = gradients.sums().gradients;
  const at::Tensor& averaged = average->flats()[ParameterStore::kWeights];
  scratch.copy_(store.weights());
  store.weights().copy_(averaged);
  averaged.copy_(scratch);
  store.adopted().push();
}

std::map<std::string, std::string> ModuleLearner::settings() const {
  std::map<std::string, std::string> texts;
  for (const std::string& flag : learner_flags()) texts[flag] = find_setting(flag).text(*config_);
  return texts;
}

}  // namespace lockstep
