#pragma once

#include <memory>

#include "base/files.h"
#include "worker/compile/inductor/request.h"

namespace torch::inductor {
class AOTIModelContainerRunner;
}

namespace lockstep::inductor {

constexpr const char* kManifestFile = "manifest.json";  // The compiler writes the manifest last.

// Overwritten marks which of a call's tensors and outputs are written to before backward.
struct Overwritten {
  std::vector<bool> tensors;
  std::vector<bool> outputs;
};

// A Library is the generated forward and backward of one block, loaded from a folder of the cache.
class Library : public std::enable_shared_from_this<Library> {
 public:
  Library(const fs::path& folder, at::Device device);
  ~Library();

  // Returns why the block could not be compiled, or "" if it was.
  const std::string& refusal() const { return refusal_; }
  // Returns whether the code is valid for a CallForm's sizes.
  bool accepts(const Shape& sizes) const;
  // Runs the block as one autograd node.
  Tensors call(const Tensors& tensors, const Overwritten& overwritten) const;

 private:
  class Function;
  using Runner = std::unique_ptr<torch::inductor::AOTIModelContainerRunner>;

  struct Tangent {
    std::size_t output;
    Shape order;
  };
  struct Gradient {
    std::size_t argument;
    std::vector<std::size_t> tangents;  // The gradient depends on these entries of `tangents_`.
  };

  std::string refusal_;
  nlohmann::json guards_;
  std::vector<std::size_t> saved_;  // indices into forward's arguments followed by its results
  std::vector<Tangent> tangents_;
  std::vector<Gradient> gradients_;
  Runner forward_;
  Runner backward_;  // The backward runner is null if nothing needs a gradient.
};

}  // namespace lockstep::inductor
