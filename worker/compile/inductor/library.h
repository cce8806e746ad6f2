#pragma once

#include <memory>

#include "base/files.h"
#include "worker/compile/inductor/request.h"

namespace torch::inductor {
class AOTIModelContainerRunner;
}

namespace lockstep::inductor {

constexpr const char* kManifestFile = "manifest.json";  // written last

// Which of a call's tensors and outputs something writes to before backward.
struct Overwritten {
  std::vector<bool> tensors;
  std::vector<bool> outputs;
};

// The generated forward and backward of one block, from a folder of the cache.
class Library : public std::enable_shared_from_this<Library> {
 public:
  Library(const fs::path& folder, at::Device device);
  ~Library();

  // Why there is no code, if there is none.
  const std::string& refusal() const { return refusal_; }
  // Whether the code holds for a CallForm's sizes.
  bool accepts(const Shape& sizes) const;
  // One node to autograd.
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
    std::vector<std::size_t> tangents;  // that reach it
  };

  std::string refusal_;
  nlohmann::json guards_;
  std::vector<std::size_t> saved_;  // among forward's arguments, and then its results
  std::vector<Tangent> tangents_;
  std::vector<Gradient> gradients_;
  Runner forward_;
  Runner backward_;  // null if nothing needs a gradient
};

}  // namespace lockstep::inductor
