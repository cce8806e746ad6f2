#include <algorithm>

#include "loader/formats/formats.h"
#include "loader/formats/splits.h"
#include "loader/formats/tar_index.h"

namespace lockstep {
namespace {

std::vector<SplitFile> shard_files(const fs::path& folder, Split split) {
  return files_of(folder, split, {".tar", ".tar.gz", ".tgz"});
}

class Shards : public FileIndex {
 public:
  Shards(const DataRequest& request, Split split) {
    for (const SplitFile& file : shard_files(request.path, split)) {
      const auto samples = index_tar(file.path, request.decoding.cache_folder);
      samples_.insert(samples_.end(), samples.begin(), samples.end());
      paths_.push_back(file.path);
      ends_.push_back(std::ssize(samples_));
    }
    if (paths_.empty()) throw no_evaluation_data(request.path);
  }

  std::int64_t size() const override { return std::ssize(samples_); }
  Entry open(std::int64_t id) const override {
    return {InputFile(shard_of(id)), samples_[id].offset, samples_[id].size};
  }
  std::string describe(std::int64_t id) const override {
    return fmt::format("{} in {}", tar_member_at(shard_of(id), samples_[id].offset), shard_of(id).string());
  }
  void add_to(Checksum& checksum) const override { checksum.add(bytes_of(std::span(samples_))); }

  const std::vector<TarSample>& samples() const { return samples_; }
  const fs::path& shard_of(std::int64_t id) const {
    return paths_[std::ranges::upper_bound(ends_, id) - ends_.begin()];
  }

 private:
  std::vector<fs::path> paths_;
  std::vector<std::int64_t> ends_;  // of each shard's samples
  std::vector<TarSample> samples_;
};

}  // namespace

bool holds_shards(const fs::path& folder) { return !shard_files(folder, Split::kTrain).empty(); }

StoredData read_shards(const DataRequest& request) {
  auto shards = std::make_unique<Shards>(request, Split::kTrain);
  const std::int64_t classes =
      class_count(request, std::ranges::max(shards->samples(), {}, &TarSample::label).label + 1);
  if (request.split == Split::kEval) shards = std::make_unique<Shards>(request, Split::kEval);

  std::vector<std::int32_t> labels(shards->size());
  for (std::int64_t id = 0; id < shards->size(); ++id) {
    labels[id] = shards->samples()[id].label;
    check_label(labels[id], classes, shards->shard_of(id), id);
  }
  return {decode_files(std::move(shards), request.decoding, request.path),
          class_targets(std::move(labels), classes)};
}

}  // namespace lockstep
