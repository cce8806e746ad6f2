#pragma once

#include <mutex>
#include <set>

#include "worker/graph/operators.h"
#include "worker/graph/saved_tensors.h"

// Frozen weights that are held in 16 bits take the run's type only while an operator reads them.
namespace lockstep {

constexpr const char* kWiden = "lockstep::widen";

// Converts the tensors of these names before each node that reads them.
Graph with_widening(Graph graph, const std::set<std::string>& narrow);

// The operator that such a graph needs, and what keeps autograd from holding on to its results.
class Widener {
 public:
  explicit Widener(at::ScalarType type) : type_(type) {}

  static BoundOperators operators(const std::shared_ptr<Widener>& widener);
  // For SavedTensorsHooks: a widened weight, or a view of one, is converted again in backward.
  SavedTensorsHooks::Unpack pack(const at::Tensor& tensor) const;

 private:
  struct Source {
    c10::weak_intrusive_ptr<c10::StorageImpl> widened;  // keeps its address from being used again
    at::Tensor narrow;
  };

  at::Tensor widen(const at::Tensor& narrow, bool is_factor);

  at::ScalarType type_;
  mutable std::mutex mutex_;  // virtual ranks run side by side
  std::map<const c10::StorageImpl*, Source> sources_;
};

}  // namespace lockstep
