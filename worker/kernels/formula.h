#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

// A Formula holds element-wise arithmetic as data, so that one kernel can run any chain and its derivative.
namespace lockstep {

class Formula;

// A Term is a value of a formula. The formula must not move while its terms are in use.
struct Term {
  Formula* formula;
  int index;
};

class Formula {
 public:
  // The comments on Op call a step's operands a, b and c.
  enum class Op : std::uint8_t {
    kInput,     // The step reads the input with the index `number`.
    kConstant,  // The constant is `number`.
    kNoise,     // Dropout's factor is 0 with probability `number`, and 1 / (1 - number) otherwise.
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kMultiplyAdd,  // a x b + c
    kClamp,        // clamp(a, b, c), with constant b and c
    kSqrt,
    kSigmoid,
    kSilu,
    kGelu,
    // The remaining operators occur only in derivatives.
    kSiluSlope,
    kGeluSlope,
    kClampBackward,  // The result is the gradient b where a is between the constant c and `number`.
  };

  struct Step {
    Op op;
    std::array<int, 3> operands{-1, -1, -1};  // indices of earlier steps
    double number = 0;

    bool operator==(const Step&) const = default;
  };

  Term input();
  Term constant(double number) { return append({.op = Op::kConstant, .number = number}); }
  // Each call gives an independent dropout mask.
  Term noise(double probability);
  Term apply(Op op, std::initializer_list<Term> operands, double number = 0);

  // Appends the reverse-mode derivative. Returns the gradient of each earlier step that `result` depends on.
  std::vector<std::optional<Term>> differentiate(Term result, Term gradient);

  const std::vector<Step>& steps() const { return steps_; }
  // Returns the step of each input.
  const std::vector<int>& inputs() const { return inputs_; }
  // Returns, for each step, whether one of `results` depends on it.
  std::vector<bool> needed_for(const std::vector<int>& results) const;

 private:
  // Appends the step, or reuses an equal step that already exists.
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
// The gradient of clamp() is zero at the bounds, as for ReLU and hardtanh.
Term clamp(Term a, double lowest, double highest);

}  // namespace lockstep
