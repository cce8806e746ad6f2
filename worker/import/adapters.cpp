#include "worker/import/adapters.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "worker/core/tensors.h"

namespace lockstep {
namespace {

// Replaces the layer's literal `scaling` factor by `tensor`, and returns whether it found such a factor.
bool scale_by_tensor(Graph& graph, const std::string& module, double scaling, const std::string& tensor) {
  for (Node& node : graph.nodes) {
    if (node.module != module || node.op != "aten::mul.Tensor") continue;
    const auto* factor = std::get_if<double>(&node.arguments.at(1));
    if (factor == nullptr || *factor != scaling) continue;
    if (!graph.tensors.contains(tensor)) graph.tensors[tensor] = graph.new_value();
    node.arguments[1] = graph.tensors.at(tensor);
  }
  return graph.tensors.contains(tensor);
}

}  // namespace

void set_lora_alphas(Model& model, const std::vector<double>& alphas) {
  if (!model.signature || model.signature->adapters.empty())
    throw bad_input("--lora_alpha needs the export of a peft model with one active LoRA adapter");
  for (const auto& [module, adapter] : model.signature->adapters) {
    TensorSpec scaling{
        .name = module + ".scaling", .role = TensorSpec::Role::kFrozen, .in_state_dict = false};
    for (const double alpha : alphas) scaling.by_member.push_back(adapter.scaling / adapter.alpha * alpha);
    const auto runs = [&name = module](const Node& node) { return node.module == name; };
    for (Graph* graph : {&model.training, &model.evaluation}) {
      if (std::ranges::any_of(graph->nodes, runs) &&
          !scale_by_tensor(*graph, module, adapter.scaling, scaling.name))
        throw bad_input(
            "--lora_alpha: '{}' does not scale its adapter as a plain LoRA layer does; variants such as DoRA "
            "keep their own alpha",
            module);
    }
    model.tensors.push_back(std::move(scaling));
  }
}

void redraw_adapters(Model& model) {
  bool any = false;
  for (TensorSpec& spec : model.tensors) {
    if (spec.role != TensorSpec::Role::kParameter || !spec.stored) continue;
    if (spec.name.find(".lora_B.") != std::string::npos && to_tensor(*spec.stored).any().item<bool>()) {
      throw bad_input("--init_seed would draw the adapters anew, but '{}' is not zero, as a new adapter's is",
                      spec.name);
    }
    if (spec.name.find(".lora_A.") == std::string::npos || spec.shape.size() < 2) continue;
    spec.stored.reset();
    spec.init = {Init::Kind::kUniform,
                 1 / std::sqrt(count_elements({spec.shape.begin() + 1, spec.shape.end()}))};
    any = true;
  }
  if (!any) throw bad_input("--init_seed has no effect, since all first weights come from a file");
}

}  // namespace lockstep
