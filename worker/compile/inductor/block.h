#pragma once

#include "worker/compile/inductor/cache.h"
#include "worker/graph/executor.h"

namespace lockstep::inductor {

// A Block is one place in a graph where generated code runs.
class Block {
 public:
  struct Description {
    std::string name;
    Graph graph;                        // The graph writes to none of its inputs.
    std::vector<Variation> variations;  // indexed by input
    Overwritten overwritten;            // indexed by input and by output
  };

  Block(Description description, std::shared_ptr<Cache> cache, at::TensorOptions weights);

  void call(Stack& stack);

 private:
  // Returns null if the interpreter must run this call.
  const Library* library_for(const CallForm& form);

  Description description_;
  std::shared_ptr<Cache> cache_;
  at::Device device_;
  nlohmann::json json_;
  Executor interpreter_;
  std::map<nlohmann::json, std::vector<std::shared_ptr<const Library>>> variants_;  // keyed by argument forms
  int variant_count_ = 0;
};

}  // namespace lockstep::inductor
