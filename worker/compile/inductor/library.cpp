#include "worker/compile/inductor/library.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>

#include <algorithm>

#include "base/json.h"
#include "worker/graph/arithmetic.h"

namespace lockstep::inductor {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Evaluates a guard's term, which is a number, {"size": position}, or [function, operands...].
c10::IValue value_of(const nlohmann::json& term, const Shape& sizes) {
  if (term.is_object()) return sizes.at(term.at("size"));
  if (term.is_boolean()) return term.get<bool>();
  if (term.is_number())
    return term.is_number_float() ? c10::IValue(term.get<double>()) : term.get<std::int64_t>();
  Stack operands;
  for (std::size_t i = 1; i < term.size(); ++i) operands.push_back(value_of(term[i], sizes));
  find_arithmetic("python::" + term[0].get<std::string>())(operands);
  return operands[0];
}

Tensors run(torch::inductor::AOTIModelContainerRunner& runner, Tensors inputs) {
  // The code has its casts already, and autocast would add more to the operators that it calls.
  const c10::impl::ExcludeDispatchKeyGuard as_compiled(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView plain;
  return runner.boxed_run(std::move(inputs));
}

}  // namespace

class Library::Function : public torch::autograd::Function<Function> {
 public:
  struct Call : torch::CustomClassHolder {
    std::shared_ptr<const Library> library;
    std::size_t arguments;
    std::vector<std::pair<Shape, at::TensorOptions>> outputs;
  };

  static variable_list forward(AutogradContext* autograd, at::TensorList given, const Library& library,
                               const Overwritten& overwritten) {
    Tensors known;
    for (const at::Tensor& tensor : given) known.push_back(in_order(tensor, dimension_order(tensor)));
    Tensors outputs = run(*library.forward_, known);
    known.insert(known.end(), outputs.begin(), outputs.end());
    outputs.resize(overwritten.outputs.size());

    // A saved tensor may be a view of an overwritten input or output, which autograd would not notice.
    std::vector<bool> changes = overwritten.tensors;
    changes.insert(changes.end(), overwritten.outputs.begin(), overwritten.outputs.end());
    Tensors saved;
    for (const std::size_t source : library.saved_) {
      at::Tensor& tensor = saved.emplace_back(known.at(source));
      for (std::size_t i = 0; i < changes.size(); ++i) {
        if (changes[i] && tensor.is_alias_of(known[i])) tensor = with_own_memory(tensor);
      }
    }
    autograd->save_for_backward(saved);

    const auto call = c10::make_intrusive<Call>();
    call->library = library.shared_from_this();
    call->arguments = given.size();
    Tensors constant;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      call->outputs.emplace_back(outputs[i].sizes().vec(), outputs[i].options());
      if (std::ranges::count(library.tangents_, i, &Tangent::output) == 0) constant.push_back(outputs[i]);
    }
    autograd->mark_non_differentiable(constant);
    autograd->set_materialize_grads(false);
    autograd->saved_data["call"] = c10::IValue::make_capsule(call);
    return outputs;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& of_outputs) {
    TORCH_CHECK(!c10::GradMode::is_enabled(), "generated code has no second derivative; leave out --compile");
    const auto call = c10::static_intrusive_pointer_cast<Call>(autograd->saved_data["call"].toCapsule());
    const Library& library = *call->library;
    variable_list gradients(call->arguments + 2);
    if (library.gradients_.empty()) return gradients;

    Tensors inputs = autograd->get_saved_variables();
    for (const auto& [output, order] : library.tangents_) {
      const auto& [shape, options] = call->outputs[output];
      inputs.push_back(
          in_order(of_outputs[output].defined() ? of_outputs[output] : at::zeros(shape, options), order));
    }
    Tensors results = run(*library.backward_, std::move(inputs));
    // A weight that the loss does not reach must get no gradient, or the optimizer would decay it.
    const auto is_given = [&](std::size_t tangent) {
      return of_outputs[library.tangents_[tangent].output].defined();
    };
    for (std::size_t i = 0; const auto& [argument, tangents] : library.gradients_) {
      if (tangents.empty() || std::ranges::any_of(tangents, is_given))
        gradients[argument] = std::move(results[i]);
      ++i;
    }
    return gradients;
  }

 private:
  // Copies the tensor and keeps its strides, even where they skip or repeat elements.
  static at::Tensor with_own_memory(const at::Tensor& tensor) {
    const at::Tensor copy = tensor.new_empty_strided(tensor.sizes(), tensor.strides());
    const std::int64_t span = static_cast<std::int64_t>(copy.storage().nbytes()) / copy.element_size();
    copy.as_strided({span}, {1}).copy_(tensor.as_strided({span}, {1}));
    return copy;
  }
};

Library::Library(const fs::path& folder, at::Device device) {
  const auto load = [&](const char* part) {
    // A single-threaded runner keeps no CUDA events, which a CUDA graph could not capture.
    return torch::inductor::getAOTIModelRunnerRegistry().at(c10::DeviceTypeName(device.type(), true))(
        folder / part / "model.so", 1, device.str(), folder / part, /*run_single_threaded=*/true);
  };
  try {
    const nlohmann::json manifest = parse_json(read_file(folder / kManifestFile), kManifestFile);
    refusal_ = manifest.value("refusal", "");
    if (!refusal_.empty()) return;
    guards_ = manifest.at("guards");
    manifest.at("saved").get_to(saved_);
    for (const auto& tangent : manifest.at("tangents"))
      tangents_.push_back({tangent.at("output"), tangent.at("order")});
    for (const auto& gradient : manifest.at("gradients"))
      gradients_.push_back({gradient.at("argument"), gradient.at("tangents")});
    forward_ = load("forward");
    if (!gradients_.empty()) backward_ = load("backward");
  } catch (const std::exception& error) {
    throw failure("cannot load the generated code in {}, so delete that folder: {}", folder.string(),
                  first_line(error));
  }
}

Library::~Library() = default;

bool Library::accepts(const Shape& sizes) const {
  return std::ranges::all_of(guards_, [&](const auto& guard) { return value_of(guard, sizes).toBool(); });
}

Tensors Library::call(const Tensors& tensors, const Overwritten& overwritten) const {
  return Function::apply(at::TensorList(tensors), *this, overwritten);
}

}  // namespace lockstep::inductor
