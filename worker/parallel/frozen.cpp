#include "worker/parallel/frozen.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>

#include "base/input_file.h"
#include "collectives/exchange.h"
#include "collectives/host_copy.h"
#include "worker/device/host_allocator.h"

namespace lockstep {
namespace {

struct Form {
  at::ScalarType type;
  bool per_member;
};

bool have_same_values(const Array& one, const Array& other) {
  if (one.type != other.type || one.strides != other.strides) return false;
  if (one.bytes.data() == other.bytes.data()) return true;
  const bool same = one.bytes == other.bytes;
  for (const Array* array : {&one, &other}) drop_pages({array->bytes, array->owner});
  return same;
}

// Rank 0 decides the forms, since only it has the values.
std::vector<Form> agree_on_forms(Communicator& host, const std::vector<Slot>& slots, at::ScalarType weights,
                                 const std::vector<Arrays>& values) {
  std::vector<Form> forms(slots.size());
  for (std::size_t i = 0; i < slots.size() && host.rank() == 0; ++i) {
    const Array& first = values[0].at(slots[i].name);
    const bool alike = std::ranges::all_of(
        values, [&](const Arrays& member) { return have_same_values(first, member.at(slots[i].name)); });
    forms[i] = {alike ? held_type(first.type, weights) : weights, !alike};
  }
  const std::string bytes = broadcast_text(host, std::string(bytes_of(std::span(forms))));
  std::memcpy(forms.data(), bytes.data(), bytes.size());
  return forms;
}

std::int64_t aligned_bytes(const at::Tensor& tensor) {
  constexpr std::int64_t kUnit = kAlignment * sizeof(float);
  return std::max<std::int64_t>(1, divide_up(tensor.numel() * tensor.element_size(), kUnit)) * kUnit;
}

}  // namespace

at::ScalarType held_type(Element stored, at::ScalarType weights) {
  return stored == Element::kFloat16 || stored == Element::kBFloat16 ? scalar_type(stored) : weights;
}

at::Tensor frozen_placeholder(const Slot& slot, at::ScalarType type, std::int64_t members) {
  const Slot alone{{}, slot.shape, slot.strides, 0, slot.length};
  return alone.view_in(at::empty({slot.length * members}, at::TensorOptions(type).device(at::kMeta)),
                       Range{0, members});
}

Tensors hold_frozen(const Rank& rank, const std::vector<Slot>& slots, at::ScalarType weights, int members,
                    const std::vector<Arrays>& values) {
  if (slots.empty()) return {};
  const std::vector<Form> forms = agree_on_forms(rank.host, slots, weights, values);
  Tensors held;
  std::int64_t bytes = 0;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    held.push_back(frozen_placeholder(slots[i], forms[i].type, forms[i].per_member ? members : 1));
    bytes += aligned_bytes(held.back());
  }

  std::optional<HostCopy> on_host;
  if (!rank.device.is_gpu()) on_host.emplace(rank.host, bytes);
  const at::Tensor flat =
      on_host ? tensor_over(counted_memory(bytes / on_host->sharers(), [&] { return on_host->memory(); }),
                            {bytes}, at::kByte, at::kCPU)
              : at::zeros({bytes}, at::TensorOptions(at::kByte).device(rank.device.where()));
  for (std::int64_t offset = 0; at::Tensor& tensor : held) {
    const at::Tensor room = flat.narrow(0, offset, aligned_bytes(tensor));
    offset += room.numel();
    tensor = room.view(tensor.scalar_type()).as_strided(tensor.sizes(), tensor.strides()).variable_data();
  }

  on_first_rank(rank.host, [&] {
    for (std::size_t i = 0; i < slots.size(); ++i) {
      for (int member = 0; member < (forms[i].per_member ? members : 1); ++member)
        copy_array(values[member].at(slots[i].name), forms[i].per_member ? held[i][member] : held[i]);
    }
  });
  on_host ? on_host->broadcast() : rank.broadcast(flat);
  return held;
}

}  // namespace lockstep
