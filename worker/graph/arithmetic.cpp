#include "worker/graph/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::string_view kPrefix = "python::";
// Sizes are far below this limit, so doubles hold them exactly.
constexpr double kLargestInteger = 0x1p53;

enum class Gives : std::uint8_t {
  kLikeOperands,
  kInteger,
  kReal,
  kTruth,
  kBits
};  // kBits gives a bool if all operands are bools, and an integer otherwise.

struct Function {
  std::string_view name;
  std::size_t operands;
  Gives gives;
  double (*compute)(double, double);
};

template <typename Operation>
double apply(double a, double b) {
  return static_cast<double>(Operation()(a, b));
}

template <typename Operation>
double apply_to_bits(double a, double b) {
  return static_cast<double>(Operation()(std::llround(a), std::llround(b)));
}

double shifted(double a, double places) { return std::floor(a * std::exp2(places)); }

constexpr std::array<Function, 28> kFunctions{{
    {"add", 2, Gives::kLikeOperands, apply<std::plus<>>},
    {"sub", 2, Gives::kLikeOperands, apply<std::minus<>>},
    {"mul", 2, Gives::kLikeOperands, apply<std::multiplies<>>},
    {"truediv", 2, Gives::kReal, apply<std::divides<>>},
    {"floordiv", 2, Gives::kLikeOperands, [](double a, double b) { return std::floor(a / b); }},
    {"mod", 2, Gives::kLikeOperands, [](double a, double b) { return a - (b * std::floor(a / b)); }},
    {"pow", 2, Gives::kLikeOperands, [](double a, double b) { return std::pow(a, b); }},
    {"sym_max", 2, Gives::kLikeOperands, [](double a, double b) { return std::max(a, b); }},
    {"sym_min", 2, Gives::kLikeOperands, [](double a, double b) { return std::min(a, b); }},
    {"eq", 2, Gives::kTruth, apply<std::equal_to<>>},
    {"ne", 2, Gives::kTruth, apply<std::not_equal_to<>>},
    {"lt", 2, Gives::kTruth, apply<std::less<>>},
    {"le", 2, Gives::kTruth, apply<std::less_equal<>>},
    {"gt", 2, Gives::kTruth, apply<std::greater<>>},
    {"ge", 2, Gives::kTruth, apply<std::greater_equal<>>},
    {"and_", 2, Gives::kBits, apply_to_bits<std::bit_and<>>},
    {"or_", 2, Gives::kBits, apply_to_bits<std::bit_or<>>},
    {"xor", 2, Gives::kBits, apply_to_bits<std::bit_xor<>>},
    {"lshift", 2, Gives::kInteger, shifted},
    {"rshift", 2, Gives::kInteger, [](double a, double b) { return shifted(a, -b); }},
    {"sym_not", 1, Gives::kTruth, apply<std::equal_to<>>},  // A missing operand counts as 0.
    {"neg", 1, Gives::kLikeOperands, [](double a, double) { return -a; }},
    {"sym_float", 1, Gives::kReal, apply<std::plus<>>},
    {"sym_int", 1, Gives::kInteger, apply<std::plus<>>},
    {"trunc", 1, Gives::kInteger, apply<std::plus<>>},
    {"floor", 1, Gives::kInteger, [](double a, double) { return std::floor(a); }},
    {"ceil", 1, Gives::kInteger, [](double a, double) { return std::ceil(a); }},
    {"_sym_sqrt", 1, Gives::kReal, [](double a, double) { return std::sqrt(a); }},
}};

c10::IValue evaluate(const Function& function, const Stack& operands) {
  if (operands.size() != function.operands)
    throw bad_input("{} takes {} operands", function.name, function.operands);
  const double result = function.compute(operands[0].toScalar().toDouble(),
                                         operands.size() > 1 ? operands[1].toScalar().toDouble() : 0);
  const bool of_truths =
      function.gives == Gives::kBits && std::ranges::all_of(operands, &c10::IValue::isBool);
  if (function.gives == Gives::kTruth || of_truths) return result != 0;
  const bool inexact = std::ranges::any_of(operands, &c10::IValue::isDouble) || result != std::trunc(result);
  if (function.gives == Gives::kReal || (function.gives == Gives::kLikeOperands && inexact)) return result;
  if (std::isnan(result) || std::abs(result) > kLargestInteger)
    throw bad_input("{} of two sizes gives {}", function.name, result);
  return static_cast<std::int64_t>(result);
}

}  // namespace

std::function<void(Stack&)> find_arithmetic(std::string_view name) {
  if (!name.starts_with(kPrefix)) return nullptr;
  const auto* function = std::ranges::find(kFunctions, name.substr(kPrefix.size()), &Function::name);
  if (function == kFunctions.end()) return nullptr;
  return [function](Stack& stack) { stack = {evaluate(*function, stack)}; };
}

}  // namespace lockstep
