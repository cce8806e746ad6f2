#pragma once

#include <memory>

#include "worker/compile/passes.h"

namespace lockstep {

// Whether the members that run together get the same inputs, or each input is [members, ...].
enum class Feed : std::uint8_t { kShared, kPerMember };

// A compiled graph. It holds no weights, so one serves every member of an array, and their moving averages.
class Executable {
 public:
  virtual ~Executable() = default;

  // Each member's outputs. `parameters` has a tensor for each of the graph's `tensors`, in their order.
  virtual std::vector<Tensors> run(const Tensors& parameters, const Tensors& inputs, Feed feed,
                                   const NodeObserver& observer) = 0;
};

// Throws bad input for a graph that can't run with these options.
std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options,
                                    const PassObserver& observer = {});

}  // namespace lockstep
