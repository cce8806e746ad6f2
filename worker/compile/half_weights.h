#pragma once

#include <mutex>
#include <set>

#include "worker/graph/operators.h"
#include "worker/graph/saved_tensors.h"

// Frozen weights that are held in 16 bits take the run's type only while an operator reads them.
namespace lockstep {

constexpr const char* kWiden = "lockstep::widen";

// Converts the tensors of these names before each node that reads them.
Graph with_upcasts(Graph graph, const std::set<std::string>& half);

// The operator that such a graph needs, and what keeps autograd from holding on to its results.
class Upcaster {
 public:
  explicit Upcaster(at::ScalarType type) : type_(type) {}

  static BoundOperators operators(const std::shared_ptr<Upcaster>& upcaster);
  // For SavedTensorsHooks: a widened weight, or a view of one, is converted again in backward.
  SavedTensorsHooks::Unpack pack(const at::Tensor& tensor) const;

 private:
  struct Source {
    c10::weak_intrusive_ptr<c10::StorageImpl> upcast;  // keeps its address from being used again
    at::Tensor half;
  };

  at::Tensor upcast_tensor(const at::Tensor& half, bool is_factor);

  at::ScalarType type_;
  mutable std::mutex mutex_;  // virtual ranks run side by side
  std::map<const c10::StorageImpl*, Source> sources_;
};

}  // namespace lockstep
