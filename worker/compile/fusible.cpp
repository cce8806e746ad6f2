#include "worker/compile/fusible.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "worker/graph/uses.h"

namespace lockstep {
namespace {

using Kind = Fusible::Kind;
using Op = Formula::Op;

// Arguments lets a rule read a node's arguments. fit() turns false if one is not what the rule needs.
class Arguments {
 public:
  Arguments(const Node& node, const std::function<Term(std::size_t)>& term_of)
      : node_(node), term_of_(term_of) {}

  const Node& node() const { return node_; }
  bool fit() const { return fit_; }
  void require(bool condition) { fit_ = fit_ && condition; }
  bool has(std::size_t position) const { return !is_left_out(node_, position); }

  // Returns the term of a tensor argument, or a constant term for a number.
  Term operator[](std::size_t position) {
    if (argument_as<Value>(node_, position)) return term_of_(position);
    return term_of_(0).formula->constant(number(position));
  }

  double number(std::size_t position, std::optional<double> fallback = {}) {
    const std::optional<double> given = has(position) ? number_argument(node_, position) : fallback;
    require(given.has_value());
    return given.value_or(0);
  }

 private:
  const Node& node_;
  const std::function<Term(std::size_t)>& term_of_;
  bool fit_ = true;
};

Term applied(Op op, Term x) { return x.formula->apply(op, {x}); }
Term scaled(double factor, Term x) { return factor == 1 ? x : factor * x; }
Term rectified(Term x) { return clamp(x, 0, std::numeric_limits<double>::infinity()); }

Term power(Arguments& a) {
  const double exponent = a.number(1);
  a.require(exponent == 2 || exponent == 3);
  return exponent == 2 ? a[0] * a[0] : a[0] * a[0] * a[0];
}

Term gelu(Arguments& a) {
  const Term x = a[0];
  if (argument_as<std::string>(a.node(), 1) != "tanh") return applied(Op::kGelu, x);
  const double slope = 2 * std::sqrt(2 / std::numbers::pi);  // (1 + tanh(u)) / 2 equals sigmoid(2u).
  const Term factor = multiply_add(x * x, x.formula->constant(0.044715 * slope), x.formula->constant(slope));
  return x * applied(Op::kSigmoid, x * factor);
}

Term dropout(Arguments& a) {
  const double probability = a.number(1);
  a.require(probability > 0 && probability < 1 && argument_as<bool>(a.node(), 2) == true);
  return a[0] * a[0].formula->noise(probability);
}

Term conversion(Arguments& a) {
  const auto type = argument_as<Deferred>(a.node(), 1);
  a.require(a.node().arguments.size() == 2 &&
            (type == Deferred::kWeightType || type == Deferred::kAutocastType));
  return a[0];
}

// Applies a normalisation's weight and bias.
Term affine(Arguments& a, std::size_t weight, bool may_have_bias = true) {
  if (!may_have_bias || !a.has(weight + 1)) return a.has(weight) ? a[0] * a[weight] : a[0];
  return a.has(weight) ? multiply_add(a[0], a[weight], a[weight + 1]) : a[0] + a[weight + 1];
}

Term batch_norm(Arguments& a) {
  const std::optional<bool> training = argument_as<bool>(a.node(), 5);
  a.require(training && (*training || a.has(3)) && a.has(3) == a.has(4));
  a.require(number_argument(a.node(), 6) && number_argument(a.node(), 7));
  return affine(a, 1);
}

Term group_norm(Arguments& a) {
  a.require(a.number(1) > 0 && a.number(4, 0) >= 0);
  return affine(a, 2);
}

template <bool kCentres>
Term layer_norm(Arguments& a) {
  a.require(argument_as<Shape>(a.node(), 1) && a.number(kCentres ? 4 : 3, 0) >= 0);
  return affine(a, 2, kCentres);
}

struct FusionRule {
  std::string_view name;
  Kind kind;
  Term (*formula)(Arguments&);
};

constexpr std::array<FusionRule, 23> kFusionRules{{
    {"to", Kind::kConversion, conversion},
    {"add", Kind::kCheap, [](Arguments& a) { return a[0] + scaled(a.number(2, 1), a[1]); }},
    {"sub", Kind::kCheap, [](Arguments& a) { return a[0] - scaled(a.number(2, 1), a[1]); }},
    {"rsub", Kind::kCheap, [](Arguments& a) { return a[1] - scaled(a.number(2, 1), a[0]); }},
    {"mul", Kind::kCheap, [](Arguments& a) { return a[0] * a[1]; }},
    {"div", Kind::kCheap, [](Arguments& a) { return a[0] / a[1]; }},
    {"neg", Kind::kCheap, [](Arguments& a) { return -1 * a[0]; }},
    {"pow", Kind::kCheap, power},
    {"square", Kind::kCheap, [](Arguments& a) { return a[0] * a[0]; }},
    {"sqrt", Kind::kCheap, [](Arguments& a) { return applied(Op::kSqrt, a[0]); }},
    {"sigmoid", Kind::kCheap, [](Arguments& a) { return applied(Op::kSigmoid, a[0]); }},
    {"relu", Kind::kCheap, [](Arguments& a) { return rectified(a[0]); }},
    {"relu6", Kind::kCheap, [](Arguments& a) { return clamp(a[0], 0, 6); }},
    {"hardtanh", Kind::kCheap, [](Arguments& a) { return clamp(a[0], a.number(1, -1), a.number(2, 1)); }},
    {"leaky_relu", Kind::kCheap,
     [](Arguments& a) { return rectified(a[0]) + (a.number(1, 0.01) * (a[0] - rectified(a[0]))); }},
    {"hardswish", Kind::kCheap, [](Arguments& a) { return (1.0 / 6) * (a[0] * clamp(3 + a[0], 0, 6)); }},
    {"silu", Kind::kCostly, [](Arguments& a) { return applied(Op::kSilu, a[0]); }},
    {"gelu", Kind::kCostly, gelu},
    {"dropout", Kind::kCostly, dropout},
    {"batch_norm", Kind::kNormalisation, batch_norm},
    {"group_norm", Kind::kNormalisation, group_norm},
    {"layer_norm", Kind::kNormalisation, layer_norm<true>},
    {"rms_norm", Kind::kNormalisation, layer_norm<false>},
}};

// Finds a rule by bare name, such as "add" for "aten::add_.Tensor". Unlisted overloads take other arguments.
const FusionRule* rule_of(const Node& node) {
  constexpr std::string_view kAten = "aten::";
  constexpr std::array kOverloads{"", ".Tensor", ".Scalar", ".Tensor_Scalar", ".dtype"};
  if (!node.op.starts_with(kAten) || node.outputs.size() != 1 || !argument_as<Value>(node, 0)) return nullptr;
  const std::size_t dot = std::min(node.op.find('.'), node.op.size());
  std::string_view name = std::string_view(node.op).substr(kAten.size(), dot - kAten.size());
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto* rule = std::ranges::find(kFusionRules, name, &FusionRule::name);
  return rule != kFusionRules.end() && std::ranges::count(kOverloads, node.op.substr(dot)) > 0 ? rule
                                                                                               : nullptr;
}

bool is_per_channel(const Node& norm) {
  return norm.op == "aten::batch_norm" || norm.op == "aten::group_norm";
}

}  // namespace

std::optional<Fusible> as_fusible(const Node& node) {
  const FusionRule* rule = rule_of(node);
  if (rule == nullptr) return std::nullopt;
  Formula trial;
  const std::function<Term(std::size_t)> any_input = [&](std::size_t) { return trial.input(); };
  Arguments arguments(node, any_input);
  rule->formula(arguments);
  if (!arguments.fit()) return std::nullopt;
  // A product is costly because LibTorch reduces a broadcast factor's gradient from a full-size temporary.
  const bool is_product = rule->name == "mul" && node.inputs().size() == 2;
  return Fusible{is_product ? Kind::kCostly : rule->kind,
                 node.op.substr(0, node.op.find('.')).ends_with('_')};
}

Term formula_of(const Node& node, const std::function<Term(std::size_t)>& term_of) {
  Arguments arguments(node, term_of);
  return rule_of(node)->formula(arguments);
}

Normalisation normalisation_of(const Node& node) {
  Normalisation places;
  for (std::size_t position = 1; position < node.arguments.size(); ++position) {
    if (!argument_as<Value>(node, position)) continue;
    (node.op == "aten::batch_norm" && position >= 3 ? places.running : places.parameters).push_back(position);
  }
  return places;
}

std::optional<Statistics> statistics_for(const Node& node, const at::Tensor& input,
                                         std::span<at::Tensor> parameters, const Tensors& running) {
  if (input.dim() < (is_per_channel(node) ? 2 : 1)) return std::nullopt;
  const Shape features = is_per_channel(node) ? Shape{input.size(1)} : std::get<Shape>(node.arguments[1]);
  const auto fits = [&](const at::Tensor& tensor) { return tensor.sizes() == at::IntArrayRef(features); };
  if (!std::ranges::all_of(parameters, fits) || !std::ranges::all_of(running, fits)) return std::nullopt;

  Statistics statistics{.shape = input.sizes().vec()};
  Shape& shape = statistics.shape;
  if (!is_per_channel(node)) {
    if (features.empty() || features.size() > shape.size() ||
        !std::equal(features.rbegin(), features.rend(), shape.rbegin()))
      return std::nullopt;
    std::fill_n(shape.rbegin(), features.size(), 1);
    statistics.centres = node.op == "aten::layer_norm";
    const double rounding = input.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                               : std::numeric_limits<float>::epsilon();
    statistics.eps = statistics.centres ? number_argument(node, 4).value_or(1e-5)
                                        : number_argument(node, 3).value_or(rounding);
    return statistics;
  }

  std::fill(shape.begin() + 2, shape.end(), 1);
  for (at::Tensor& parameter : parameters) parameter = parameter.view(at::IntArrayRef(shape).slice(1));
  if (node.op == "aten::group_norm") {
    statistics.groups = std::get<std::int64_t>(node.arguments[1]);
    statistics.eps = number_argument(node, 4).value_or(1e-5);
    return shape[1] % statistics.groups == 0 ? std::optional(statistics) : std::nullopt;
  }
  const bool training = std::get<bool>(node.arguments[5]);
  shape[0] = 1;
  statistics.eps = number_argument(node, 7).value_or(0);
  if (training) statistics.momentum = number_argument(node, 6);
  if (!running.empty())
    std::tie(statistics.running_mean, statistics.running_variance) = std::tie(running[0], running[1]);
  return training && input.numel() == shape[1] ? std::nullopt : std::optional(statistics);
}

}  // namespace lockstep
