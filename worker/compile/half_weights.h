#pragma once

#include <mutex>
#include <set>

#include "worker/graph/operators.h"
#include "worker/graph/saved_tensors.h"

// Frozen weights that are stored in half precision are upcast only while an operator reads them.
namespace lockstep {

constexpr const char* kUpcast = "lockstep::upcast";

// Inserts an upcast before each node that reads one of the tensors named in `half`.
Graph with_upcasts(Graph graph, const std::set<std::string>& half);

// An Upcaster provides the operator that with_upcasts() inserts, and stops autograd from keeping its results.
class Upcaster {
 public:
  explicit Upcaster(at::ScalarType type) : type_(type) {}

  static BoundOperators operators(const std::shared_ptr<Upcaster>& upcaster);
  // This hook for SavedTensorsHooks drops an upcast weight, or a view of one, and upcasts again in backward.
  SavedTensorsHooks::Unpack pack(const at::Tensor& tensor) const;

 private:
  struct Source {
    c10::weak_intrusive_ptr<c10::StorageImpl> upcast;  // The weak reference stops reuse of the address.
    at::Tensor half;
  };

  at::Tensor upcast_tensor(const at::Tensor& half, bool is_factor);

  at::ScalarType type_;
  mutable std::mutex mutex_;  // Virtual ranks share an Upcaster across threads.
  std::map<const c10::StorageImpl*, Source> sources_;
};

}  // namespace lockstep
