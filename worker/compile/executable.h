#pragma once

#include <memory>

#include "worker/compile/passes.h"

namespace lockstep {

// Feed says whether the members that run together share their inputs, or each input is [members, ...].
enum class Feed : std::uint8_t { kShared, kPerMember };

// An Executable is a compiled graph. It holds no weights, so all members and their moving averages share it.
class Executable {
 public:
  virtual ~Executable() = default;

  // Returns each member's outputs. `parameters` has a tensor for each of the graph's `tensors`, in order.
  virtual std::vector<Tensors> run(const Tensors& parameters, const Tensors& inputs, Feed feed,
                                   const NodeObserver& observer) = 0;
};

// Throws bad input for a graph that can't run with these options.
std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options,
                                    const PassObserver& observer = {});

}  // namespace lockstep
