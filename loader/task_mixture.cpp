#include "loader/task_mixture.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/checksum.h"
#include "base/random.h"

namespace lockstep {
namespace {

constexpr double kLastExponent = 0.2;

class Mixture : public Dataset {
 public:
  // A Locate returns the task of a sample's part, and the part's index in that task's endless run of samples.
  using Locate = std::function<std::pair<std::size_t, std::int64_t>(SampleKey, std::size_t part)>;

  Mixture(TaskSets sets, std::int64_t size, std::size_t parts, Locate locate)
      : sets_(std::move(sets)), size_(size), parts_(parts), locate_(std::move(locate)) {}

  std::int64_t size() const override { return size_; }
  bool decodes() const override { return std::ranges::any_of(sets_, &Dataset::decodes); }

  std::vector<Field> fields() const override {
    std::vector<Field> all;
    for (std::size_t part = 0; part < parts_; ++part) {
      std::vector<Field> part_fields = sets_[0]->fields();
      part_fields.push_back({Field::Type::kInt64, {}, kTaskField});
      for (Field& field : part_fields) field.name = mixed_name(part, field.name);
      std::ranges::copy(part_fields, std::back_inserter(all));
    }
    return all;
  }

  std::string fingerprint() const override {
    Checksum checksum;
    for (const auto& set : sets_) checksum.add(set->fingerprint());
    return checksum.hex();
  }

  void add_contents(Checksum& checksum) const override {
    for (const auto& set : sets_) set->add_contents(checksum);
  }

  void read(SampleKey key, std::span<std::byte* const> places) const override {
    const std::size_t each = places.size() / parts_;
    for (std::size_t part = 0; part < parts_; ++part) {
      const auto [task, place] = locate_(key, part);
      const Dataset& set = *sets_[task];
      const auto part_places = places.subspan(part * each, each);
      set.read({place % set.size(), place / set.size()}, part_places.first(each - 1));
      *reinterpret_cast<std::int64_t*>(part_places.back()) = static_cast<std::int64_t>(task);
    }
  }

 private:
  TaskSets sets_;
  std::int64_t size_;
  std::size_t parts_;
  Locate locate_;
};

std::int64_t largest_size(const TaskSets& sets) { return std::ranges::max(sets, {}, &Dataset::size)->size(); }

}  // namespace

std::size_t TaskSampler::operator()(Cursor step) const {
  const double progress =
      anneal_epochs > 0
          ? std::min(1.0, static_cast<double>(step.epoch) / static_cast<double>(anneal_epochs - 1))
          : 0;
  std::vector<double> sums;
  sums.reserve(weights.size());
  for (double sum = 0; const double weight : weights)
    sums.push_back(sum += std::pow(weight, std::lerp(1.0, kLastExponent, progress)));
  const double draw = Random(Purpose::kTaskChoice, {seed, step.epoch, step.position}).uniform(0, sums.back());
  return std::ranges::lower_bound(sums, draw) - sums.begin();
}

std::unique_ptr<Dataset> zipped(TaskSets sets) {
  const std::int64_t size = largest_size(sets);
  const std::size_t parts = sets.size();
  return std::make_unique<Mixture>(std::move(sets), size, parts, [size](SampleKey key, std::size_t part) {
    return std::pair(part, (key.epoch * size) + key.id);
  });
}

std::unique_ptr<Dataset> interleaved(TaskSets sets, TaskSampler sampler) {
  const std::int64_t size = largest_size(sets);
  return std::make_unique<Mixture>(
      std::move(sets), size, 1, [size, sampler = std::move(sampler)](SampleKey key, std::size_t) {
        return std::pair(sampler({key.epoch, key.batch_position}), (key.epoch * size) + key.id);
      });
}

std::unique_ptr<Dataset> back_to_back(TaskSets sets) {
  std::vector<std::int64_t> starts{0};
  for (const auto& set : sets) starts.push_back(starts.back() + set->size());
  return std::make_unique<Mixture>(std::move(sets), starts.back(), 1, [starts](SampleKey key, std::size_t) {
    const auto start = std::ranges::upper_bound(starts, key.id) - 1;
    return std::pair(static_cast<std::size_t>(start - starts.begin()), key.id - *start);
  });
}

}  // namespace lockstep
