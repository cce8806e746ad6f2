#include "worker/data/fake_data.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.h"
#include "loader/formats/generated.h"

namespace lockstep {
namespace {

constexpr std::int64_t kClipClasses = 10;
constexpr std::int64_t kClipFrames = 8;

// Returns noise that fits an imported model. If the model returns its loss, its last input is the target.
StoredData noise_for(const Signature& model, Split split, std::int64_t count, TargetUse use) {
  StoredData data;
  for (const IoSpec& io : model.inputs) {
    if (std::ranges::count(io.shape, -1) > 0)
      throw bad_input("--fake_data needs a fixed shape, but the model's input '{}' has {}", io.name,
                      io.shape);
    data.arrays.push_back(noise_column(split, count, to_lower(io.name), io.type, io.shape));
  }
  if (model.returns_loss && data.arrays.size() > 1) {
    data.targets = {data.arrays.back()};
    data.arrays.pop_back();
  } else if (model.prediction && use != TargetUse::kAsStored) {
    const bool classes = use == TargetUse::kClasses;
    data.targets = {noise_column(split, count, "target", classes ? Element::kInt64 : Element::kFloat32,
                                 classes ? Shape() : model.prediction->shape)};
  }
  return data;
}

}  // namespace

StoredData fake_samples(const FakeRequest& request, std::int64_t usual_classes) {
  const auto& [split, use, count, shape, classes, model] = request;
  if (model != nullptr) {
    const bool classifies_images = use == TargetUse::kClasses && model->prediction &&
                                   model->prediction->shape.size() == 1 &&
                                   model->inputs.size() == (model->returns_loss ? 2 : 1) &&
                                   model->inputs[0].shape == Shape{shape.channels, shape.height, shape.width};
    if (!classifies_images) return noise_for(*model, split, count, use);
    usual_classes = model->prediction->shape[0];
  }
  return generate_noise(split, count, shape, classes > 0 ? classes : usual_classes);
}

StoredData fake_clips(const FakeRequest& request, std::int64_t frames) {
  const auto& [split, use, count, shape, classes, model] = request;
  if (model != nullptr) return noise_for(*model, split, count, use);
  StoredData data = generate_noise(split, count, shape, classes > 0 ? classes : kClipClasses);
  data.frames = frames > 0 ? frames : kClipFrames;
  return data;
}

}  // namespace lockstep
