#include "worker/graph/saved_tensors.h"

#include <torch/csrc/autograd/engine.h>

#include <mutex>
#include <utility>

namespace lockstep {
namespace {

namespace autograd = torch::autograd;

thread_local const SavedTensorsHooks::Pack* current_pack = nullptr;

class PackedTensor : public autograd::SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override { unpack_ = (*current_pack)(tensor); }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  SavedTensorsHooks::Unpack unpack_;
};

// Autograd asks its engine for the hooks, and only Python's engine has any.
class EngineWithHooks : public autograd::Engine {
 public:
  static Engine& instance() {
    static EngineWithHooks engine;
    return engine;
  }

  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return current_pack != nullptr ? std::make_unique<PackedTensor>() : nullptr;
  }
};

}  // namespace

SavedTensorsHooks::SavedTensorsHooks(Pack pack)
    : pack_(std::move(pack)), outer_(std::exchange(current_pack, &pack_)) {
  static std::once_flag installed;
  std::call_once(installed, autograd::set_default_engine_stub, EngineWithHooks::instance);
}

SavedTensorsHooks::~SavedTensorsHooks() { current_pack = outer_; }

}  // namespace lockstep
