#include "worker/kernels/formula.h"

#include <algorithm>
#include <stdexcept>

namespace lockstep {
namespace {

using Op = Formula::Op;

// Returns each operand's part of the `gradient` of the step `result`.
std::vector<Term> operand_gradients(Term result, Term gradient) {
  Formula& formula = *result.formula;
  const Formula::Step step = formula.steps()[result.index];
  const Term a{&formula, step.operands[0]};
  const Term b{&formula, step.operands[1]};
  switch (step.op) {
    case Op::kInput:
    case Op::kConstant:
    case Op::kNoise: return {};
    case Op::kAdd: return {gradient, gradient};
    case Op::kSubtract: return {gradient, -1 * gradient};
    case Op::kMultiply: return {gradient * b, gradient * a};
    case Op::kDivide: return {gradient / b, -1 * (gradient / b * result)};
    case Op::kMultiplyAdd: return {gradient * b, gradient * a, gradient};
    case Op::kClamp:
      return {formula.apply(Op::kClampBackward, {a, gradient, b}, formula.steps()[step.operands[2]].number)};
    case Op::kSqrt: return {gradient / (2 * result)};
    case Op::kSigmoid: return {gradient * (1 - result) * result};
    case Op::kSilu: return {formula.apply(Op::kSiluSlope, {a}) * gradient};
    case Op::kGelu: return {formula.apply(Op::kGeluSlope, {a}) * gradient};
    default: throw std::logic_error("a formula has no second derivative");
  }
}

}  // namespace

Term Formula::append(const Step& step) {
  const auto index = static_cast<int>(std::ranges::find(steps_, step) - steps_.begin());
  if (index == std::ssize(steps_)) steps_.push_back(step);
  return {this, index};
}

Term Formula::input() {
  const Term term = append({.op = Op::kInput, .number = static_cast<double>(inputs_.size())});
  inputs_.push_back(term.index);
  return term;
}

Term Formula::noise(double probability) {
  steps_.push_back({.op = Op::kNoise, .number = probability});
  return {this, static_cast<int>(steps_.size()) - 1};
}

Term Formula::apply(Op op, std::initializer_list<Term> operands, double number) {
  Step step{.op = op, .number = number};
  std::ranges::transform(operands, step.operands.begin(), &Term::index);
  return append(step);
}

std::vector<std::optional<Term>> Formula::differentiate(Term result, Term gradient) {
  std::vector<std::optional<Term>> gradients(steps_.size());
  gradients[result.index] = gradient;
  for (int index = result.index; index >= 0; --index) {
    const std::optional<Term> of_step = gradients[index];
    if (!of_step) continue;
    for (std::size_t i = 0; const Term part : operand_gradients({this, index}, *of_step)) {
      std::optional<Term>& sum = gradients[steps_[index].operands[i++]];
      sum = sum ? *sum + part : part;
    }
  }
  return gradients;
}

std::vector<bool> Formula::needed_for(const std::vector<int>& results) const {
  std::vector<bool> needed(steps_.size());
  for (const int result : results) needed[result] = true;
  for (std::size_t index = steps_.size(); index-- > 0;) {
    for (const int operand : steps_[index].operands) {
      if (needed[index] && operand >= 0) needed[operand] = true;
    }
  }
  return needed;
}

Term operator+(Term a, Term b) { return a.formula->apply(Op::kAdd, {a, b}); }
Term operator-(Term a, Term b) { return a.formula->apply(Op::kSubtract, {a, b}); }
Term operator*(Term a, Term b) { return a.formula->apply(Op::kMultiply, {a, b}); }
Term operator/(Term a, Term b) { return a.formula->apply(Op::kDivide, {a, b}); }
Term multiply_add(Term a, Term b, Term c) { return a.formula->apply(Op::kMultiplyAdd, {a, b, c}); }

Term clamp(Term a, double lowest, double highest) {
  return a.formula->apply(Op::kClamp, {a, a.formula->constant(lowest), a.formula->constant(highest)});
}

}  // namespace lockstep
