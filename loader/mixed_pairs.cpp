#include "loader/mixed_pairs.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/random.h"

namespace lockstep {
namespace {

// CutMix's rectangle lies around a random pixel, and is cut off at the image's edges.
MixingPlan draw_plan(MixingAlphas alphas, const MixingSettings& settings, Random random) {
  if (alphas == MixingAlphas{}) return {};
  const bool cuts = alphas.mixup == 0 || (alphas.cutmix > 0 && random.below(2) == 1);
  const double weight = random.beta(cuts ? alphas.cutmix : alphas.mixup);
  if (!cuts) return {weight, weight};
  const auto stretch = [&](std::int64_t extent) {
    const auto whole = static_cast<double>(extent);
    const auto centre = static_cast<double>(random.below(extent));
    const double half = std::floor(std::sqrt(1 - weight) * whole / 2);
    return std::pair(std::max(centre - half, 0.0), std::min(centre + half, whole));
  };
  const auto [top, bottom] = stretch(settings.height);
  const auto [left, right] = stretch(settings.width);
  const double pasted =
      (bottom - top) * (right - left) / static_cast<double>(settings.height * settings.width);
  return {1 - pasted, 1, top, bottom, left, right};
}

class MixedPairs : public Dataset {
 public:
  MixedPairs(const Dataset& samples, MixingSettings settings)
      : samples_(samples),
        settings_(std::move(settings)),
        input_(samples.fields().front()),
        target_(samples.fields().back()) {}

  std::int64_t size() const override { return samples_.size(); }
  std::string fingerprint() const override { return samples_.fingerprint(); }
  void add_contents(Checksum& checksum) const override { samples_.add_contents(checksum); }
  bool decodes() const override { return samples_.decodes(); }
  std::optional<Batching> batching() const override { return samples_.batching(); }
  std::string file_of(std::int64_t id) const override { return samples_.file_of(id); }

  std::vector<Field> fields() const override {
    return {input_,
            {input_.type, input_.shape, "partner"},
            {target_.type, target_.shape, "partner_target"},
            {Field::Type::kFloat64,
             {std::ssize(settings_.alphas), sizeof(MixingPlan) / sizeof(double)},
             "mixing_plans"},
            target_};
  }

  void read(SampleKey key, std::span<std::byte* const> places) const override {
    samples_.read(key, std::array{places[kFirstInput], places[kFirstTarget]});
    try {
      samples_.read(partner_of(key), std::array{places[kPartnerInput], places[kPartnerTarget]});
    } catch (const BadSample&) {  // A bad partner is reported when it is read as a sample itself.
      std::memcpy(places[kPartnerInput], places[kFirstInput], input_.bytes());
      std::memcpy(places[kPartnerTarget], places[kFirstTarget], target_.bytes());
    }
    write_plans(key, places, 0);
  }

  void read_rows(std::span<const SampleKey> keys, std::span<std::byte* const> places) const override {
    std::vector<SampleKey> partners;
    for (const SampleKey key : keys) partners.push_back(partner_of(key));
    samples_.read_rows(keys, std::array{places[kFirstInput], places[kFirstTarget]});
    samples_.read_rows(partners, std::array{places[kPartnerInput], places[kPartnerTarget]});
    for (std::size_t row = 0; row < keys.size(); ++row) write_plans(keys[row], places, row);
  }

 private:
  // Each sample is a partner once in an epoch.
  SampleKey partner_of(SampleKey key) const {
    key.id = Permutation(size(), Random(Purpose::kPartner, {settings_.seed, key.epoch}))(key.id);
    return key;
  }

  bool lacks_label(const std::byte* targets, std::size_t row) const {
    return target_.type == Field::Type::kInt64 &&
           std::memcmp(targets + (row * target_.bytes()), &kNoTarget, sizeof kNoTarget) == 0;
  }

  void write_plans(SampleKey key, std::span<std::byte* const> places, std::size_t row) const {
    const bool labelled =
        !lacks_label(places[kFirstTarget], row) && !lacks_label(places[kPartnerTarget], row);
    const Random random(Purpose::kMixing, {settings_.seed, key.epoch, key.id});
    auto* plan = reinterpret_cast<MixingPlan*>(places[kMixingPlans]) + (row * settings_.alphas.size());
    for (const MixingAlphas alphas : settings_.alphas)
      *plan++ = labelled ? draw_plan(alphas, settings_, random) : MixingPlan();
  }

  const Dataset& samples_;
  MixingSettings settings_;
  Field input_;
  Field target_;
};

}  // namespace

std::unique_ptr<Dataset> mixed_pairs(const Dataset& samples, MixingSettings settings) {
  return std::make_unique<MixedPairs>(samples, std::move(settings));
}

}  // namespace lockstep
