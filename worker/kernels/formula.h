#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

// Element-wise arithmetic as data, so that one kernel can run any chain of it, and its derivative.
namespace lockstep {

class Formula;

// A value of a formula, which must stay where it is while terms are combined.
struct Term {
  Formula* formula;
  int index;
};

class Formula {
 public:
  // Of the operands a, b and c.
  enum class Op : std::uint8_t {
    kInput,     // `number` says which
    kConstant,  // `number`
    kNoise,     // dropout's factor: 0 with the probability `number`, and else 1 / (1 - number)
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kMultiplyAdd,  // a x b + c
    kClamp,        // a, between the constants b and c
    kSqrt,
    kSigmoid,
    kSilu,
    kGelu,
    // Only in derivatives.
    kSiluSlope,
    kGeluSlope,
    kClampBackward,  // the gradient b, where a is between the constant c and `number`
  };

  struct Step {
    Op op;
    std::array<int, 3> operands{-1, -1, -1};  // earlier steps
    double number = 0;

    bool operator==(const Step&) const = default;
  };

  Term input();
  Term constant(double number) { return append({.op = Op::kConstant, .number = number}); }
  // Each has a mask of its own.
  Term noise(double probability);
  Term apply(Op op, std::initializer_list<Term> operands, double number = 0);

  // Appends the derivative, in reverse mode. Gives each earlier step's gradient, if `result` depends on it.
  std::vector<std::optional<Term>> differentiate(Term result, Term gradient);

  const std::vector<Step>& steps() const { return steps_; }
  // The step of each input.
  const std::vector<int>& inputs() const { return inputs_; }
  // By step: whether one of `results` depends on it.
  std::vector<bool> needed_for(const std::vector<int>& results) const;

 private:
  // Or finds the same step again.
  Term append(const Step& step);

  std::vector<Step> steps_;
  std::vector<int> inputs_;
};

Term operator+(Term a, Term b);
Term operator-(Term a, Term b);
Term operator*(Term a, Term b);
Term operator/(Term a, Term b);
inline Term operator+(double a, Term b) { return b.formula->constant(a) + b; }
inline Term operator-(double a, Term b) { return b.formula->constant(a) - b; }
inline Term operator*(double a, Term b) { return b.formula->constant(a) * b; }
inline Term operator/(double a, Term b) { return b.formula->constant(a) / b; }
Term multiply_add(Term a, Term b, Term c);
// Its gradient is zero at the bounds, as that of ReLU and hardtanh is.
Term clamp(Term a, double lowest, double highest);

}  // namespace lockstep
