#pragma once

#include <set>

#include "worker/compile/inductor/compilers.h"
#include "worker/compile/inductor/library.h"

namespace lockstep::inductor {

// A Cache holds a replica's generated code. All ranks and runs on a host share its folder on disk.
class Cache {
 public:
  Cache(Settings settings, at::Device device, bool deterministic);

  // Runs a forward pass in which load() only notes the missing code, and then compiles all of it at once.
  void fill(const std::function<void()>& forward);
  bool is_filling() const { return is_filling_; }

  // If sizes vary, each `variant` of a block's code is valid for some of them. A missing variant is compiled
  // for this call's sizes, except during fill(), when load() returns null for it.
  std::shared_ptr<const Library> load(const std::string& name, const nlohmann::json& block,
                                      const CallForm& form, int variant);

  // Logs that `what` is left to the interpreter, once for each distinct text.
  void note_interpreted(const std::string& what);

 private:
  Settings settings_;
  at::Device device_;
  nlohmann::json platform_;  // The code depends on these facts besides the block and its call.
  std::map<fs::path, std::shared_ptr<const Library>> loaded_;
  bool is_filling_ = false;
  std::vector<CompilerTask> missing_;
  std::set<std::string> noted_;
};

}  // namespace lockstep::inductor
