#include "worker/kernels/tile_program.h"

#include <algorithm>

namespace lockstep::sweep {
namespace {

using Kind = Instruction::Kind;

bool is_given(const Formula::Step& step) {
  return step.op == Formula::Op::kInput || step.op == Formula::Op::kConstant;
}

bool commutes(const Formula::Step& step) {
  return step.op == Formula::Op::kAdd || step.op == Formula::Op::kMultiply ||
         step.op == Formula::Op::kMultiplyAdd;
}

// Every computed step is stored at first. Most are only ever read from the accumulator.
void drop_idle_stores(std::vector<Instruction>& program, std::size_t slots) {
  std::vector<bool> is_read(slots);
  for (const auto& [kind, target, step] : program) {
    if (kind == Kind::kLoad) is_read[target] = true;
    for (const int slot : {step.operands[1], step.operands[2]}) {
      if (slot >= 0) is_read[slot] = true;
    }
  }
  std::erase_if(program,
                [&](const Instruction& one) { return one.kind == Kind::kStore && !is_read[one.target]; });
}

}  // namespace

std::vector<Instruction> program_for(const Formula& formula, const std::vector<int>& outputs,
                                     const std::vector<int>& sums, int streams) {
  std::vector<int> results = outputs;
  results.insert(results.end(), sums.begin(), sums.end());
  const std::vector<bool> needed = formula.needed_for(results);

  std::vector<Instruction> program;
  int held = -1;
  const auto hold = [&](int step) {
    if (step >= 0 && step != held) program.push_back({Kind::kLoad, held = step});
  };
  for (int index = 0; index < std::ssize(needed); ++index) {
    if (!needed[index]) continue;
    if (Formula::Step step = formula.steps()[index]; !is_given(step)) {
      if (commutes(step) && step.operands[1] == held) std::swap(step.operands[0], step.operands[1]);
      hold(step.operands[0]);
      program.insert(program.end(), {{Kind::kCompute, index, step}, {Kind::kStore, held = index}});
    }
    for (int i = 0; i < std::ssize(results); ++i) {
      if (results[i] != index) continue;
      hold(index);
      const int sum = i - static_cast<int>(outputs.size());
      program.push_back(sum < 0 ? Instruction{Kind::kOutput, i} : Instruction{Kind::kSum, sum});
    }
  }
  drop_idle_stores(program, needed.size());

  const std::int64_t length = std::ssize(program);
  for (int stream = streams; stream-- > 0;)
    program.insert(program.begin() + 1 + ((length - 1) * stream / streams), {Kind::kPrefetch, stream});
  return program;
}

}  // namespace lockstep::sweep
