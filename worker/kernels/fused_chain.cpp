#include "worker/kernels/fused_chain.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

namespace lockstep {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

FusedChain::FusedChain(std::size_t inputs, bool normalises,
                       const std::function<Term(const std::vector<Term>&)>& result)
    : normalises_(normalises) {
  std::vector<Term> terms;
  std::generate_n(std::back_inserter(terms), inputs, [&] { return formula_.input(); });
  const Term mean = formula_.input();
  const Term scale = formula_.input();
  const Term gradient = formula_.input();
  if (normalises) terms[0] = (terms[0] - mean) * scale;
  const Term last = result(terms);
  result_ = last.index;
  draws_ = std::ranges::count(formula_.steps(), Formula::Op::kNoise, &Formula::Step::op) > 0;

  const auto gradients = formula_.differentiate(last, gradient);
  for (const Term term : terms)
    gradients_.push_back(gradients[term.index].value_or(formula_.constant(0)).index);
  correlation_ = (Term{&formula_, gradients_[0]} * terms[0]).index;
  scaled_gradient_ = (Term{&formula_, gradients_[0]} * scale).index;
}

class FusedChain::Function : public torch::autograd::Function<Function> {
 public:
  struct Call : torch::CustomClassHolder {
    Call(std::shared_ptr<const FusedChain> of, const at::Tensor& like, Statistics over)
        : chain(std::move(of)), layout(like), statistics(std::move(over)) {}

    std::shared_ptr<const FusedChain> chain;
    Layout layout;
    Statistics statistics;
    std::uint64_t key = chain->draws_ ? draw_noise_key() : 0;
    std::vector<std::size_t> differentiated;  // indices of the inputs that need a gradient
    std::vector<Wanted> wanted;               // The inputs' gradients precede a normalisation's two sums.

    // Returns whether the first input's gradient also flows through its statistics.
    bool differentiates_statistics() const {
      return chain->normalises_ && !statistics.is_fixed() && !differentiated.empty() &&
             differentiated[0] == 0;
    }
  };

  static at::Tensor forward(AutogradContext* autograd, at::TensorList given,
                            const c10::intrusive_ptr<Call>& call) {
    const FusedChain& chain = *call->chain;
    Tensors inputs = given.vec();
    const auto [mean, scale] =
        chain.normalises_ ? take_moments(given[0], call->layout, call->statistics) : Moments();
    inputs.insert(inputs.end(), {mean, scale});
    at::Tensor result = evaluate(chain.formula_, call->layout, inputs, {{chain.result_}}, call->key)[0];

    plan_backward(*call, given);
    std::vector<int> steps;
    std::ranges::transform(call->wanted, std::back_inserter(steps), &Wanted::step);
    const std::vector<bool> needed = chain.formula_.needed_for(steps);
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (!needed[chain.formula_.inputs()[i]]) inputs[i].reset();
    }
    autograd->save_for_backward(inputs);
    autograd->saved_data["call"] = c10::IValue::make_capsule(call);
    return result;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& of_result) {
    const auto call = c10::static_intrusive_pointer_cast<Call>(autograd->saved_data["call"].toCapsule());
    const FusedChain& chain = *call->chain;
    Tensors inputs = autograd->get_saved_variables();
    const Moments moments{inputs.end()[-2], inputs.back()};
    inputs.push_back(of_result[0]);
    const Tensors results = evaluate(chain.formula_, call->layout, inputs, call->wanted, call->key);

    variable_list gradients(chain.gradients_.size() + 1);
    for (std::size_t i = 0; const std::size_t input : call->differentiated)
      gradients[input] = results[i++].to(of_result[0].scalar_type());
    if (call->differentiates_statistics()) {
      const auto is_it = [&](const at::Tensor& other) { return other.is_same(results[0]); };
      const bool is_unshared = !is_it(of_result[0]) && std::ranges::count_if(results, is_it) == 1;
      gradients[0] = normalisation_backward(inputs[0], call->layout, call->statistics, moments,
                                            {results[0], is_unshared, results.end()[-2], results.back()});
    }
    return gradients;
  }

 private:
  static void plan_backward(Call& call, at::TensorList inputs) {
    const FusedChain& chain = *call.chain;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i].requires_grad()) continue;
      const bool is_whole = inputs[i].sizes() == at::IntArrayRef(call.layout.sizes());
      const bool only_scales = i == 0 && chain.normalises_ && call.statistics.is_fixed();
      call.differentiated.push_back(i);
      call.wanted.push_back({only_scales ? chain.scaled_gradient_ : chain.gradients_[i],
                             is_whole ? std::nullopt : std::optional(inputs[i].sizes().vec())});
    }
    if (!call.differentiates_statistics()) return;
    for (const int step : {chain.gradients_[0], chain.correlation_})
      call.wanted.push_back({step, call.statistics.shape});
  }
};

at::Tensor FusedChain::operator()(const Tensors& inputs, std::size_t like,
                                  const Statistics& statistics) const {
  return Function::apply(at::TensorList(inputs),
                         c10::make_intrusive<Function::Call>(shared_from_this(), inputs[like], statistics));
}

}  // namespace lockstep
