#pragma once

#include "worker/core/tensors.h"

namespace lockstep {

// Returns a complex tensor as pairs of real numbers, a sparse one as dense, and any other as it is.
at::Tensor dense_and_real(const at::Tensor& tensor);

// These parameters belong to a Python module, and their values lie in a store's flat buffer. A parameter of
// another type than the buffer keeps its memory, and the buffer holds its master copy.
class AdoptedParameters {
 public:
  // Returns the strides for the parameter's place in the buffer, which are its own unless they leave gaps.
  static Shape strides_of(const at::Tensor& parameter);

  bool empty() const { return entries_.empty(); }
  // Moves the parameter's values into `place`.
  void add(const std::string& name, const at::Tensor& parameter, const at::Tensor& place);
  // Takes in what the user's code has assigned to `.data`, or has written to a parameter of another type.
  void pull();
  // Copies the master weights to the parameters of another type. Call it after the buffer has changed.
  void push();

 private:
  struct Entry {
    std::string name;
    at::Tensor parameter;
    at::Tensor place;
    bool is_copy;  // The parameter has another type than `place`.
  };

  static void take(const Entry& entry);

  std::vector<Entry> entries_;
};

}  // namespace lockstep
