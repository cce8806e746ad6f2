#pragma once

#include <set>

#include "worker/compile/inductor/compilers.h"
#include "worker/compile/inductor/library.h"

namespace lockstep::inductor {

// A replica's generated code. Its folder on disk serves every rank and run of a host.
class Cache {
 public:
  Cache(Settings settings, at::Device device, bool deterministic);

  // Runs a forward pass in which load() only notes what is missing, and then compiles all that at once.
  void fill(const std::function<void()>& forward);
  bool is_filling() const { return is_filling_; }

  // Where sizes vary, each `variant` of a block's code holds for some of them. One that is missing is
  // compiled for this call's, or while filling, comes as null.
  std::shared_ptr<const Library> load(const std::string& name, const nlohmann::json& block,
                                      const CallForm& form, int variant);

  // Logs each text once.
  void note_interpreted(const std::string& what);

 private:
  Settings settings_;
  at::Device device_;
  nlohmann::json platform_;  // all else that the code depends on
  std::map<fs::path, std::shared_ptr<const Library>> loaded_;
  bool is_filling_ = false;
  std::vector<CompilerTask> missing_;
  std::set<std::string> noted_;
};

}  // namespace lockstep::inductor
