#include <ATen/functorch/BatchedFallback.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>

#include "worker/compile/vmap/call.h"

// Only this file uses functorch, whose C++ interface is not stable.
namespace lockstep {
namespace {

namespace functorch = at::functorch;

class VmapLevel {
 public:
  explicit VmapLevel(std::int64_t members)
      : level_(functorch::initAndPushDynamicLayer(functorch::TransformType::Vmap, members,
                                                  functorch::RandomnessType::Different)) {
    functorch::setVmapFallbackEnabled(false);  // The fallback would silently loop over the members.
  }
  VmapLevel(const VmapLevel&) = delete;
  VmapLevel& operator=(const VmapLevel&) = delete;
  ~VmapLevel() { functorch::popDynamicLayerAndDeleteMetadata(); }

  std::int64_t number() const { return level_; }

 private:
  std::int64_t level_;
};

}  // namespace

std::optional<Stacking> call_by_functorch(const VmapCall& call) {
  // The views are made first, since inside the vmap level their operators would dispatch through it.
  Tensors leading;
  call.map_stacked([&](const Stacked& operand) { return leading.emplace_back(operand.leading()); });
  Stack results;
  std::int64_t level = 0;
  try {
    const VmapLevel vmap(call.members);
    level = vmap.number();
    std::size_t next = 0;
    results =
        call.map_stacked([&](const Stacked&) { return functorch::makeBatched(leading[next++], 0, level); });
    call.op.call(results);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    return std::nullopt;  // If the error is the model's, it recurs when the members run one by one.
  }
  map_results(results, [&](const at::Tensor& result) {
    const auto [tensor, dimension] = functorch::unwrapTensorAtLevel(result, level);
    if (!dimension) return Stacked{tensor, Stacking::kShared, call.members}.leading().clone();
    return *dimension == 0 ? tensor : tensor.movedim(*dimension, 0);
  });
  call.stack = std::move(results);
  return Stacking::kLeading;
}

}  // namespace lockstep
