#include "worker/parallel/parameter_store.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "base/checksum.h"
#include "base/names.h"
#include "base/random.h"
#include "worker/parallel/frozen.h"

namespace lockstep {
namespace {

using Role = TensorSpec::Role;

Shape strides_for(const TensorSpec& spec, bool channels_last) {
  if (!spec.adopted.empty()) return AdoptedParameters::strides_of(spec.adopted.front());
  if (channels_last && spec.shape.size() == 4) return c10::get_channels_last_strides_2d(spec.shape);
  return row_major_strides(spec.shape);
}

at::Tensor first_values(const TensorSpec& spec, std::int64_t seed, std::string_view prefix, int member = 0) {
  if (spec.stored) return to_tensor(*spec.stored);
  if (const auto& values = spec.by_member; !values.empty())
    return at::scalar_tensor(values[member % values.size()], at::kDouble);
  const auto name = static_cast<std::int64_t>(Checksum().add(prefix).add(spec.name).value());
  const at::Generator generator =
      at::detail::createCPUGenerator(Random(Purpose::kWeights, {seed, name}).next());
  const at::Tensor values = at::empty(spec.shape, at::kFloat);  // Both dtypes start from float32 values.
  switch (spec.init.kind) {
    case Init::Kind::kUniform: return values.uniform_(-spec.init.scale, spec.init.scale, generator);
    case Init::Kind::kNormal: return values.normal_(spec.init.mean, spec.init.scale, generator);
    case Init::Kind::kConstant: break;
  }
  return values.fill_(spec.init.scale);
}

Array first_array(const TensorSpec& spec, std::int64_t seed, std::string_view prefix, int member) {
  if (spec.stored) return *spec.stored;
  const auto values = std::make_shared<at::Tensor>(first_values(spec, seed, prefix, member));
  return {spec.by_member.empty() ? Element::kFloat32 : Element::kFloat64, spec.shape,
          row_major_strides(spec.shape), bytes_of(*values), values};
}

}  // namespace

std::set<std::string> trained_names(const ModelSpec& model, const std::vector<std::string>& freeze,
                                    const std::string& prefix) {
  std::vector<std::string> names;
  for (const TensorSpec& spec : model.tensors) {
    if (spec.role != Role::kParameter) continue;
    names.push_back(spec.name);
    names.insert(names.end(), spec.aliases.begin(), spec.aliases.end());
  }
  const std::set<std::string> frozen = select_names(names, freeze, "--freeze", "parameter", prefix);
  const auto is_frozen = [&](const std::string& name) { return frozen.contains(name); };
  std::set<std::string> trained;
  for (const TensorSpec& spec : model.tensors) {
    if (spec.role == Role::kParameter && !is_frozen(spec.name) &&
        std::ranges::none_of(spec.aliases, is_frozen))
      trained.insert(spec.name);
  }
  return trained;
}

ParameterStore::ParameterStore(const ModelSpec& model, const Rank& rank, const StoreSettings& settings,
                               std::string prefix)
    : prefix_(std::move(prefix)),
      members_(settings.members),
      vmapped_(settings.vmapped),
      channels_last_(settings.channels_last),
      external_(model.external) {
  classify(model, settings, rank.device.where());
  lay_out(model.backward_order, rank, settings.dtype);
  if (settings.trains && slots().empty())
    throw bad_input("the model has no parameter left to train; see --freeze, and their requires_grad");
  slice_flats_.assign(settings.slices_at_once, flats_);
  for (Flats& local : slice_flats_) {
    for (const Kind kind : kChangedByForward) local[kind] = local[kind].clone();
  }
  release_frozen();
  make_leaves();
}

void ParameterStore::make_leaves() {
  leaves_.resize(slots().size() * vmap_chunks());
  for (const Entry& entry : entries_) {
    for (int chunk = 0; entry.kind == kWeights && chunk < vmap_chunks(); ++chunk) {
      const at::Tensor values = view(entry, flats_, members_of(chunk));
      const Tensors& given = entry.spec.adopted;
      if (!given.empty()) adopted_.add(entry.spec.name, given[chunk], values);
      leaves_[(entry.slot * vmap_chunks()) + chunk] = {given.empty() ? values.requires_grad_() : given[chunk],
                                                       members_of(chunk)};
    }
  }
}

void ParameterStore::classify(const ModelSpec& model, const StoreSettings& settings, at::Device device) {
  const std::set<std::string> trained = trained_names(model, settings.freeze, prefix_);
  for (const TensorSpec& spec : model.tensors) {
    Entry& entry = entries_.emplace_back(spec);
    switch (spec.role) {
      case Role::kParameter: entry.kind = trained.contains(spec.name) ? kWeights : kFrozen; break;
      case Role::kFrozen:
        if (spec.in_state_dict || !spec.by_member.empty()) {
          entry.kind = kFrozen;
        } else {  // No checkpoint can give the members different values.
          entry.constant = first_values(spec, 0, "").contiguous().to(device, settings.dtype);
        }
        break;
      case Role::kBuffer: entry.kind = kBuffers; break;
      case Role::kCounter: entry.kind = kCounters; break;
      case Role::kConstant: entry.constant = first_values(spec, 0, "").contiguous().to(device);
    }
  }
}

void ParameterStore::lay_out(const std::vector<std::string>& backward_order, const Rank& rank,
                             at::ScalarType dtype) {
  std::vector<Entry*> order;
  for (Entry& entry : entries_) {
    if (entry.kind != kKinds) order.push_back(&entry);
  }
  std::map<std::string, std::size_t> from_the_end;
  for (std::size_t left = backward_order.size(); const std::string& name : backward_order)
    from_the_end[name] = left--;
  std::ranges::stable_sort(order, std::greater(),
                           [&](const Entry* entry) { return from_the_end[entry->spec.name]; });
  std::array<std::int64_t, kKinds> ends{};
  for (Entry* entry : order) {
    const TensorSpec& spec = entry->spec;
    const std::int64_t length = count_elements(spec.shape);
    const std::int64_t alignment = entry->kind == kCounters ? 1 : kAlignment;
    entry->slot = slots_[entry->kind].size();
    slots_[entry->kind].push_back(
        {spec.name, spec.shape, strides_for(spec, channels_last_), ends[entry->kind], length});
    ends[entry->kind] += divide_up(length * members_, alignment) * alignment;
  }
  lengths_ = ends;
  const std::int64_t whole_shards = kAlignment * rank.peers.size();
  ends[kWeights] = divide_up(ends[kWeights], whole_shards) * whole_shards;
  ends[kFrozen] = 0;
  for (int kind = 0; kind < kKinds; ++kind)
    flats_[kind] = flat_zeros(rank, ends[kind], kind == kCounters ? at::kLong : dtype);
}

void ParameterStore::initialise(int member, std::int64_t seed) {
  for (const Entry& entry : entries_) {
    if (entry.kind != kFrozen && entry.spec.adopted.empty())
      copy_array(first_array(entry.spec, seed, prefix_, member), view(entry, flats_, {member, 1}));
  }
}

Arrays ParameterStore::first_frozen(int member, std::int64_t seed) const {
  Arrays values;
  for (const Entry& entry : entries_) {
    if (entry.kind == kFrozen) values[entry.spec.name] = first_array(entry.spec, seed, prefix_, member);
  }
  return values;
}

// The placeholders have the form that the model's own values would take.
void ParameterStore::release_frozen() {
  const at::ScalarType type = weights().scalar_type();
  frozen_.resize(slots(kFrozen).size());
  for (const Entry& entry : entries_) {
    if (entry.kind != kFrozen) continue;
    const TensorSpec& spec = entry.spec;
    frozen_[entry.slot] = frozen_placeholder(slots(kFrozen)[entry.slot],
                                             spec.stored ? held_type(spec.stored->type, type) : type,
                                             spec.by_member.size() > 1 ? members_ : 1);
  }
}

void ParameterStore::load_frozen(const Rank& rank, const std::vector<Arrays>& values) {
  frozen_ = hold_frozen(rank, slots(kFrozen), weights().scalar_type(), members_, values);
}

NamedTensors ParameterStore::frozen() const {
  NamedTensors tensors;
  for (const at::Tensor& tensor : frozen_) tensors.push_back({slots(kFrozen)[tensors.size()].name, tensor});
  return tensors;
}

bool ParameterStore::is_shared(const Entry& entry) const {
  return entry.kind == kKinds ||
         (entry.kind == kFrozen && frozen_[entry.slot].dim() == std::ssize(entry.spec.shape));
}

std::set<std::string> ParameterStore::shared_names() const {
  std::set<std::string> names;
  for (const Entry& entry : entries_) {
    if (is_shared(entry)) names.insert(entry.spec.name);
  }
  return names;
}

NamedTensors ParameterStore::shared_frozen() const {
  NamedTensors tensors;
  for (const Entry& entry : entries_) {
    if (entry.kind != kFrozen || !is_shared(entry) || !entry.spec.in_state_dict) continue;
    tensors.push_back({entry.spec.name, frozen_[entry.slot]});
    for (const std::string& alias : entry.spec.aliases) tensors.push_back({alias, frozen_[entry.slot]});
  }
  for (const ExternalTensor& entry : external(0)) {
    if (entry.is_frozen) tensors.push_back({entry.name, entry.tensor});
  }
  return tensors;
}

NamedTensors ParameterStore::state_dict(int member, const Flats& flats) const {
  NamedTensors tensors = named(flats, member, true);
  for (const ExternalTensor& entry : external(member)) tensors.push_back({entry.name, entry.tensor});
  return tensors;
}

NamedTensors ParameterStore::constants() const {
  NamedTensors tensors;
  for (const Entry& entry : entries_) {
    if (entry.kind == kKinds) tensors.push_back({entry.spec.name, entry.constant});
  }
  return tensors;
}

std::vector<Tensors> ParameterStore::trainable_for(const std::vector<std::string>& names,
                                                   const Flats& flats) const {
  return by_chunk_for(names, [&](const Entry& entry, int chunk) {
    return entry.kind == kWeights ? leaves(entry.slot)[chunk].parameter
                                  : view(entry, flats, members_of(chunk));
  });
}

std::vector<Tensors> ParameterStore::views_for(const std::vector<std::string>& names,
                                               const Flats& flats) const {
  return by_chunk_for(names,
                      [&](const Entry& entry, int chunk) { return view(entry, flats, members_of(chunk)); });
}

std::vector<Tensors> ParameterStore::by_chunk_for(
    const std::vector<std::string>& names,
    const std::function<at::Tensor(const Entry&, int chunk)>& tensor) const {
  std::map<std::string_view, const Entry*> by_name;
  for (const Entry& entry : entries_) by_name[entry.spec.name] = &entry;
  std::vector<Tensors> by_chunk(vmap_chunks());
  for (int chunk = 0; chunk < vmap_chunks(); ++chunk) {
    for (const std::string& name : names) by_chunk[chunk].push_back(tensor(*by_name.at(name), chunk));
  }
  return by_chunk;
}

at::Tensor ParameterStore::view(const Entry& entry, const Flats& flats, Range members) const {
  if (entry.kind == kKinds) return entry.constant;
  if (entry.kind != kFrozen) return slots_[entry.kind][entry.slot].view_in(flats[entry.kind], members);
  const at::Tensor& held = frozen_[entry.slot];
  return is_shared(entry) || members.size > 1 ? held : held[members.begin];
}

NamedTensors ParameterStore::named(const Flats& flats, int member, bool in_state_dict) const {
  NamedTensors tensors;
  for (const Entry& entry : entries_) {
    const bool changes = entry.kind == kWeights || entry.kind == kBuffers || entry.kind == kCounters;
    if (entry.spec.in_state_dict != in_state_dict || (!in_state_dict && !changes)) continue;
    const at::Tensor tensor = view(entry, flats, {member, 1});
    tensors.push_back({entry.spec.name, tensor});
    for (const std::string& alias : entry.spec.aliases) tensors.push_back({alias, tensor});
  }
  return tensors;
}

}  // namespace lockstep
