#include "worker/optim/groups.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <tuple>

#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Returns, for each slot, the first entry that matches any of its names, or else the number of entries.
std::vector<std::size_t> first_matches(const ModelSpec& model, const ParameterStore& store,
                                       const std::vector<GroupSettings>& entries) {
  std::map<std::string, std::size_t> slots;
  for (const Slot& slot : store.slots()) slots.emplace(slot.name, slots.size());
  std::vector<std::string> names;
  for (const TensorSpec& spec : model.tensors) {
    if (!slots.contains(spec.name)) continue;
    names.push_back(spec.name);
    for (const std::string& alias : spec.aliases) slots[names.emplace_back(alias)] = slots.at(spec.name);
  }

  std::vector<std::size_t> matched(store.slots().size(), entries.size());
  for (std::size_t entry = 0; entry < entries.size(); ++entry) {
    const auto selected =
        select_names(names, entries[entry].match, "--param_groups", "trained parameter", store.prefix());
    for (const std::string& name : selected)
      matched[slots.at(name)] = std::min(matched[slots.at(name)], entry);
    const bool reaches_other_models =
        !store.prefix().empty() && std::ranges::any_of(entries[entry].match, [&](const std::string& pattern) {
          return !(pattern + ".").starts_with(store.prefix());
        });
    if (!reaches_other_models && std::ranges::count(matched, entry) == 0)
      throw bad_input("--param_groups: group {} is empty, since earlier groups take all that it matches",
                      entry + 1);
  }
  return matched;
}

// Returns, for each parameter, how many layers follow its own. The result is empty without layer decay.
std::map<std::string, int> layers_after(const ModelSpec& model, const std::vector<double>& layer_decay) {
  std::map<std::string, int> after;
  if (std::ranges::min(layer_decay) == 1) return after;
  const auto& layers = model.layers;
  if (layers.size() == 1)
    throw bad_input("--layer_decay has no effect, since the model has one layer; see --param_groups");
  for (auto left = static_cast<int>(layers.size()); const auto& layer : layers) {
    --left;
    for (const std::string& name : layer) after[name] = left;
  }
  return after;
}

// An entry that names a rule for matrices gives it every matrix that it matches, hidden or not.
std::string optimizer_for(const Slot& slot, const GroupSettings* entry, const OptimizerSettings& settings,
                          const std::set<std::string>& hidden) {
  const bool named = entry != nullptr && !entry->optimizer.empty();
  const std::string& asked = named ? entry->optimizer : settings.optimizer;
  const std::string& rest = settings.rules.at(asked).for_the_rest;
  return rest.empty() || (named ? slot.shape.size() > 1 && slot.length > 0 : hidden.contains(slot.name))
             ? asked
             : rest;
}

void refuse_unused_optimizers(const std::vector<ParameterGroup>& groups, const std::set<std::string>& asked) {
  for (const std::string& name : asked) {
    if (std::ranges::count(groups, name, &ParameterGroup::optimizer) == 0)
      throw bad_input(
          "{} gets no parameter: it takes the hidden matrices, and those of a group that names it", name);
  }
}

std::string values_of(const std::vector<Hyper>& hypers, double Hyper::* field) {
  std::vector<double> values;
  std::ranges::transform(hypers, std::back_inserter(values), field);
  if (std::ranges::min(values) == std::ranges::max(values)) values.resize(1);
  return fmt::format("{:.4g}", fmt::join(values, ", "));
}

// The group whose `number` equals `entries` holds the parameters that no entry matches.
std::string group_name(std::size_t number, std::size_t entries, int layer, int layers) {
  std::string name = number < entries ? fmt::format("group {}", number + 1) : entries > 0 ? "the rest" : "";
  if (layers > 0) name += fmt::format("{}layer {} of {}", name.empty() ? "" : ", ", layer, layers);
  return name;
}

}  // namespace

std::vector<ParameterGroup> group_parameters(const ModelSpec& model, const ParameterStore& store,
                                             const OptimizerSettings& settings) {
  if (store.slots().empty()) return {{settings.optimizer, settings.rules.at(settings.optimizer).hypers}};
  const std::vector<std::size_t> matched = first_matches(model, store, settings.groups);
  std::map<std::string, int> after = layers_after(model, settings.layer_decay);
  const int layers = after.empty() ? 0 : 1 + std::ranges::max(after | std::views::values);
  const auto entry_at = [&](std::size_t entry) {
    return entry < settings.groups.size() ? &settings.groups[entry] : nullptr;
  };

  std::map<std::tuple<std::size_t, int, std::string>, std::vector<std::size_t>> alike;
  std::set<std::string> asked;
  for (std::size_t index = 0; const Slot& slot : store.slots()) {
    const GroupSettings* entry = entry_at(matched[index]);
    asked.insert(entry != nullptr && !entry->optimizer.empty() ? entry->optimizer : settings.optimizer);
    alike[{matched[index], layers - after[slot.name],
           optimizer_for(slot, entry, settings, model.hidden_matrices)}]
        .push_back(index);
    ++index;
  }

  std::vector<ParameterGroup> groups;
  for (const auto& [key, slots] : alike) {
    const auto& [number, layer, optimizer] = key;
    const GroupSettings* entry = entry_at(number);
    ParameterGroup& group = groups.emplace_back(optimizer, settings.rules.at(optimizer).hypers, slots);
    for (int member = 0; Hyper& hyper : group.hypers) {
      hyper.lr_scale = (entry != nullptr ? entry->lr_scale[member] : 1) *
                       std::pow(settings.layer_decay[member], layers - layer);
      if (entry != nullptr) hyper.weight_decay = entry->weight_decay[member];
      ++member;
    }
    group.name = group_name(number, settings.groups.size(), layer, layers);
  }
  refuse_unused_optimizers(groups, asked);
  return groups;
}

std::set<std::string> without_decay(const ParameterStore& store, const std::vector<std::string>& no_decay) {
  if (store.slots().empty()) return {};
  std::vector<std::string> names;
  std::ranges::transform(store.slots(), std::back_inserter(names), &Slot::name);
  return select_names(names, no_decay, "--no_decay", "parameter", store.prefix());
}

std::string describe_group(const ParameterGroup& group, const ParameterStore& store,
                           const std::vector<std::string>& no_decay) {
  const std::set<std::string> exempt = without_decay(store, no_decay);
  std::int64_t weights = 0;
  std::int64_t undecayed = 0;
  for (const std::size_t slot : group.slots) {
    weights += store.slots()[slot].length;
    undecayed += exempt.contains(store.slots()[slot].name) ? 1 : 0;
  }
  return fmt::format(
      "{}{} for {} in {} from {}{}; rate x {}, weight decay {}{}",
      group.name.empty() ? "" : group.name + ": ", group.optimizer, count_of(weights, "weight"),
      count_of(std::ssize(group.slots), "tensor"), store.prefix(), store.slots()[group.slots.back()].name,
      values_of(group.hypers, &Hyper::lr_scale), values_of(group.hypers, &Hyper::weight_decay),
      undecayed > 0 ? fmt::format(", but none for {} of --no_decay", count_of(undecayed, "tensor")) : "");
}

}  // namespace lockstep
