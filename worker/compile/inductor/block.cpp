#include "worker/compile/inductor/block.h"

#include <algorithm>

namespace lockstep::inductor {
namespace {

// Without a limit, a block whose sizes depend on the data could be compiled anew at every step.
constexpr int kMostVariants = 8;

}  // namespace

Block::Block(Description description, std::shared_ptr<Cache> cache, at::TensorOptions weights)
    : description_(std::move(description)),
      cache_(std::move(cache)),
      device_(weights.device()),
      json_(to_json(description_.graph, c10::typeMetaToScalarType(weights.dtype()))),
      interpreter_(std::make_shared<const Graph>(description_.graph), {}, weights) {}

void Block::call(Stack& stack) {
  const CallForm form(stack, description_.variations, device_);
  const bool is_empty = std::ranges::any_of(
      stack, [](const c10::IValue& value) { return value.isTensor() && value.toTensor().numel() == 0; });
  const Library* library = is_empty ? nullptr : library_for(form);
  Overwritten overwritten{.outputs = description_.overwritten.outputs};
  for (const std::size_t i : form.positions)
    overwritten.tensors.push_back(description_.overwritten.tensors[i]);
  const Tensors outputs =
      library != nullptr ? library->call(form.tensors, overwritten) : interpreter_.call(stack);
  stack.assign(outputs.begin(), outputs.end());
}

const Library* Block::library_for(const CallForm& form) {
  auto& variants = variants_[form.arguments];
  for (int number = 0;; ++number) {
    if (number == std::ssize(variants)) {
      if (variant_count_ == kMostVariants) {
        cache_->note_interpreted(fmt::format("the shapes of a block after its first {}", kMostVariants));
        return nullptr;
      }
      auto library = cache_->load(description_.name, json_, form, number);
      if (!library) return nullptr;
      variants.push_back(std::move(library));
      ++variant_count_;
    }
    const Library& library = *variants[number];
    if (!library.refusal().empty()) return nullptr;
    if (library.accepts(form.sizes)) return &library;
  }
}

}  // namespace lockstep::inductor
