#pragma once

#include "worker/optim/rules.h"
#include "worker/parallel/parameter_store.h"

namespace lockstep {

// RuleSettings hold all that the configuration says about one optimizer.
struct RuleSettings {
  Rule kernel;
  std::vector<std::string> state;  // These are the names from UpdateRule::state.
  std::vector<Hyper> hypers;       // indexed by member
  std::function<PerTensorUpdate(const WholeTensors&)> make_per_tensor_update;
  std::string for_the_rest;  // This is OptimizerEntry::for_the_rest.
};

// GroupSettings hold one entry of param_groups. The lists of numbers are indexed by member.
struct GroupSettings {
  std::vector<std::string> match;
  std::vector<double> lr_scale;
  std::vector<double> weight_decay;
  std::string optimizer;  // An empty name selects the run's optimizer.
};

struct OptimizerSettings {
  std::string optimizer;
  std::map<std::string, RuleSettings> rules;  // Every optimizer that may be in use has an entry.
  std::vector<GroupSettings> groups;
  std::vector<double> layer_decay;    // indexed by member
  std::vector<std::string> no_decay;  // Parameters that match these patterns get no weight decay.
  LossScale first_loss_scale;
};

// A ParameterGroup holds parameters that are updated alike.
struct ParameterGroup {
  std::string optimizer;
  std::vector<Hyper> hypers;  // indexed by member
  std::vector<std::size_t> slots;
  std::string name;  // The log shows this name, such as "group 2, layer 5". The default group has none.
};

// Puts every trained parameter in one group. Throws bad input for a pattern or an entry that takes none.
std::vector<ParameterGroup> group_parameters(const ModelSpec& model, const ParameterStore& store,
                                             const OptimizerSettings& settings);

// Returns the trained parameters that match the patterns in `no_decay`.
std::set<std::string> without_decay(const ParameterStore& store, const std::vector<std::string>& no_decay);

// Returns, say, "group 2: adamw for 1290 weights in 2 tensors from fc.weight; rate x 10, weight decay 0.1".
std::string describe_group(const ParameterGroup& group, const ParameterStore& store,
                           const std::vector<std::string>& no_decay);

}  // namespace lockstep
