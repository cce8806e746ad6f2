#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// Aliases tracks which values of a graph may share memory, and which nodes write to that memory.
class Aliases {
 public:
  explicit Aliases(const Graph& graph, const BoundOperators& bound = {});

  // Returns the value that first held the memory of `value`.
  Value root(Value value) const { return {roots_[value.index]}; }
  // Returns the roots that node number `node` writes to.
  const std::vector<Value>& written_by(std::size_t node) const { return written_[node]; }
  bool is_written(Value value) const { return last_write_[root(value).index] >= 0; }
  // Returns the last node that writes to the value's memory, or -1.
  std::int64_t last_write(Value value) const { return last_write_[root(value).index]; }

 private:
  std::vector<int> roots_;
  std::vector<std::vector<Value>> written_;
  std::vector<std::int64_t> last_write_;
};

}  // namespace lockstep
