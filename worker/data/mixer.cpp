#include "worker/data/mixer.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include <algorithm>

namespace lockstep {

Mixer::Mixer(const Dataset& samples, MixingSettings settings, const Shape& input, std::int64_t row_axis)
    : by_member_(std::ranges::count(settings.alphas, settings.alphas[0]) < std::ssize(settings.alphas)),
      row_axis_(row_axis + 1) {
  if (!by_member_) settings.alphas.resize(1);
  for (const auto [mixup, cutmix] : settings.alphas) {
    blends_ = blends_ || mixup > 0;
    cuts_ = cuts_ || cutmix > 0;
  }
  const char* flag = cuts_ ? "--cutmix" : "--mixup";
  const std::vector<Field> fields = samples.fields();
  if (fields.size() != 2) throw bad_input("{} takes samples of one input, not {}", flag, fields.size() - 1);
  if (is_ragged(fields)) throw bad_input("{} needs images of one size; resize or crop them", flag);
  if (fields[0].type == Field::Type::kInt64 && fields[0].shape == input)
    throw bad_input("{} takes images, but the samples are whole numbers, as token ids are", flag);
  if (cuts_ && input.size() < 2)
    throw bad_input("--cutmix takes images, but the samples have no rows and columns");
  if (cuts_) {
    settings.height = input[row_axis];
    settings.width = input[row_axis + 1];
  }
  pairs_ = mixed_pairs(samples, std::move(settings));
}

at::Tensor Mixer::mixed(const at::Tensor& samples, const at::Tensor& partners, const Batch& batch,
                        int member) const {
  Shape by_sample(samples.dim(), 1);
  by_sample[0] = samples.size(0);
  const auto column = [&, all = plans(batch, member)](std::size_t offset) {
    return all.select(1, static_cast<std::int64_t>(offset / sizeof(double))).reshape(by_sample);
  };
  const auto within = [&](std::int64_t axis, std::size_t begin, std::size_t end) {
    Shape shape(samples.dim(), 1);
    shape[axis] = samples.size(axis);
    const at::Tensor positions =
        at::arange(samples.size(axis), samples.options().dtype(at::kDouble)).view(shape);
    return positions.ge(column(begin)).logical_and(positions.lt(column(end)));
  };

  // The mixing works in a copy of `samples`, since convolutions pick their layout by its strides.
  at::Tensor result = samples.to(samples.is_floating_point() ? samples.scalar_type() : at::kFloat,
                                 /*non_blocking=*/false, /*copy=*/true);
  const at::Tensor theirs = partners.to(result.scalar_type());
  if (blends_)
    result.lerp_(theirs, (1 - column(offsetof(MixingPlan, blend_weight))).to(result.scalar_type()));
  if (cuts_) {
    const at::Tensor pasted =
        within(row_axis_, offsetof(MixingPlan, top), offsetof(MixingPlan, bottom))
            .logical_and(within(row_axis_ + 1, offsetof(MixingPlan, left), offsetof(MixingPlan, right)));
    at::where_out(result, pasted, theirs, result);
  }
  return samples.is_floating_point() ? result : result.round_().to(samples.scalar_type());
}

}  // namespace lockstep
