#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "worker/core/tensors.h"

namespace lockstep {

struct Init {
  enum class Kind : std::uint8_t { kConstant, kUniform, kNormal };

  Kind kind = Kind::kConstant;
  double scale = 0;  // This is the constant, the bound, or the standard deviation.
  double mean = 0;   // Only a normal distribution has a mean.
};

struct TensorSpec {
  enum class Role : std::uint8_t {
    kParameter,
    kFrozen,    // A frozen tensor has the weights' type, and never changes.
    kBuffer,    // A buffer has the weights' type, and forward changes it.
    kCounter,   // A counter is an int64, and forward changes it.
    kConstant,  // A constant keeps the type of `stored`, never changes, and is shared by all members.
  };

  std::string name;
  Shape shape;
  Role role;
  Init init;
  std::optional<Array> stored;       // Stored first values take the place of `init`.
  std::vector<std::string> aliases;  // A tied tensor has further names.
  bool in_state_dict = true;
  std::vector<double> by_member;  // A frozen scalar that is a setting has these values, and no `init`.
  // A parameter of a Python module exists already, once for each member. The store moves its values into the
  // flat buffer, and keeps the tensor itself as the leaf, so that hooks and references to it stay valid.
  Tensors adopted;
};

// An ExternalTensor is an entry of the state dict that its Python module keeps, such as a buffer.
struct ExternalTensor : NamedTensor {
  bool is_frozen;  // A frozen tensor is a parameter that has never changed.
};

// A ModelSpec is all that the engine needs to know of a model to hold, reduce and update its tensors. It says
// nothing of how the model computes.
struct ModelSpec {
  std::vector<TensorSpec> tensors;
  // Backward is expected to finish the gradients in this order. Tensors that it leaves out come last.
  std::vector<std::string> backward_order;
  // Muon updates these matrices, which are neither embeddings nor output layers.
  std::set<std::string> hidden_matrices;
  // Layer decay goes by these lists of parameters, the input's side first.
  std::vector<std::vector<std::string>> layers;
  // Returns the rest of a member's state dict as it is now, since forward may replace or resize those
  // tensors.
  std::function<std::vector<ExternalTensor>(int member)> external;
};

}  // namespace lockstep
