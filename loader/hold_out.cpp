#include "loader/hold_out.h"

#include <cmath>

#include "base/checksum.h"
#include "base/error.h"
#include "base/files.h"
#include "base/random.h"

namespace lockstep {
namespace {

class Subset : public Dataset {
 public:
  Subset(std::shared_ptr<const Dataset> whole, std::vector<std::int64_t> ids)
      : whole_(std::move(whole)), ids_(std::move(ids)) {}

  std::int64_t size() const override { return std::ssize(ids_); }
  std::vector<Field> fields() const override { return whole_->fields(); }
  std::vector<Field> typical_fields() const override { return whole_->typical_fields(); }
  bool shapes_vary() const override { return whole_->shapes_vary(); }
  bool decodes() const override { return whole_->decodes(); }
  void add_contents(Checksum& checksum) const override { whole_->add_contents(checksum); }
  std::string fingerprint() const override {
    return Checksum().add(whole_->fingerprint()).add(bytes_of(std::span(ids_))).hex();
  }
  void read(SampleKey key, std::span<std::byte* const> places) const override {
    key.id = ids_[key.id];
    whole_->read(key, places);
  }
  std::optional<Batching> batching() const override { return whole_->batching(); }
  void read_rows(std::span<const SampleKey> keys, std::span<std::byte* const> places) const override {
    std::vector<SampleKey> mapped(keys.begin(), keys.end());
    for (SampleKey& key : mapped) key.id = ids_[key.id];
    whole_->read_rows(mapped, places);
  }
  std::vector<RaggedBatch> read_ragged(const RaggedRequest& request) const override {
    RaggedRequest mapped = request;
    for (SampleKey& key : mapped.keys) key.id = ids_[key.id];
    return whole_->read_ragged(mapped);
  }
  std::string file_of(std::int64_t id) const override { return whole_->file_of(ids_[id]); }

 private:
  std::shared_ptr<const Dataset> whole_;
  std::vector<std::int64_t> ids_;
};

}  // namespace

std::vector<std::int64_t> ids_on_side(std::int64_t size, Split side, double fraction, std::int64_t seed) {
  const std::int64_t held = std::llround(fraction * static_cast<double>(size));
  if (held == 0 || held == size)
    throw bad_input("--validation_fraction {} of {} samples leaves one side empty", fraction, size);
  const Permutation place(size, Random(Purpose::kHoldOut, {seed}));
  std::vector<std::int64_t> ids;
  ids.reserve(side == Split::kEval ? held : size - held);
  for (std::int64_t id = 0; id < size; ++id) {
    if ((place(id) < held) == (side == Split::kEval)) ids.push_back(id);
  }
  return ids;
}

std::unique_ptr<Dataset> hold_out(std::shared_ptr<const Dataset> whole, Split side, double fraction,
                                  std::int64_t seed) {
  std::vector<std::int64_t> ids = ids_on_side(whole->size(), side, fraction, seed);
  return subset(std::move(whole), std::move(ids));
}

std::unique_ptr<Dataset> subset(std::shared_ptr<const Dataset> whole, std::vector<std::int64_t> ids) {
  return std::make_unique<Subset>(std::move(whole), std::move(ids));
}

}  // namespace lockstep
