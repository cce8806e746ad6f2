#include <algorithm>

#include "base/text.h"
#include "loader/formats/decompress.h"
#include "loader/formats/labels.h"
#include "loader/formats/splits.h"
#include "loader/formats/tar_index.h"

namespace lockstep {
namespace {

const Extensions kShardFiles{".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"};

// If no shard is named for training, all shards without a split in their name are used for it.
std::vector<SplitFile> shard_files(const DataRequest& request) {
  std::vector<SplitFile> files = files_of(request.path, request.split, kShardFiles, request.read_options);
  if (files.empty() && request.split == Split::kTrain && !sorted_into_classes(request))
    return unnamed_files(request.path, kShardFiles, request.read_options);
  return files;
}

// A name such as val0.tar has no split's word, and yet is not for training.
void check_other_splits(const std::vector<fs::path>& training, const ReadOptions& read_options) {
  if (!read_options.train_files.empty() || training.size() == 1) return;
  for (const fs::path& shard : training) {
    const auto words = split(shard.filename().string(), "_-. 0123456789");
    const auto found =
        std::ranges::find_if(words, [](const std::string& word) { return part_named(word).has_value(); });
    if (found != words.end() && part_named(*found) != Part::kTrain)
      return read_options.ambiguous(
          bad_input("{} would be trained on; name the splits' shards in --train_files and --eval_files",
                    shard.string()));
  }
}

class Shards : public FileIndex {
 public:
  // Adds the samples' labels to `labels`.
  void add(const fs::path& shard, const DataRequest& request, Labels& labels) {
    const ReadOptions& read_options = request.read_options;
    if (read_options.label_columns.size() > 1) throw bad_input("--label_column takes one name for shards");
    const fs::path& cache = request.decoding.cache_folder;
    const fs::path plain = to_lower(shard.string()).ends_with(".tar") ? shard : decompressed(shard, cache);
    const TarIndex index =
        index_tar(plain, cache,
                  {read_options.path_column,
                   read_options.label_columns.empty() ? "" : read_options.label_columns.front(),
                   read_options.predicts, read_options.encoding});
    for (const TarSample& sample : index.samples) labels.add(index.labels[sample.label]);
    samples_.insert(samples_.end(), index.samples.begin(), index.samples.end());
    shards_.push_back({shard, plain, std::ssize(samples_)});
  }

  // Stores the class numbers, so that the fingerprint has them whatever each shard calls its classes.
  void number(const Column& targets) {
    for (std::int64_t id = 0; id < size(); ++id) {
      std::int64_t label = 0;
      targets.values.read_row(id, &label);
      samples_[id].label = static_cast<std::int32_t>(label);
    }
  }

  std::int64_t size() const override { return std::ssize(samples_); }
  Entry open(std::int64_t id) const override {
    return {InputFile(shard_of(id).plain), samples_[id].offset, samples_[id].size};
  }
  std::string describe(std::int64_t id) const override {
    return fmt::format("{} in {}", tar_member_at(shard_of(id).plain, samples_[id].offset),
                       shard_of(id).given.string());
  }
  void add_to(Checksum& checksum) const override { checksum.add(bytes_of(std::span(samples_))); }
  void add_sizes_and_times(Checksum& checksum) const override {
    for (const Shard& shard : shards_) checksum.add(size_and_time(shard.given));
  }

 private:
  struct Shard {
    fs::path given;
    fs::path plain;    // This file is uncompressed, since samples are read in a global random order.
    std::int64_t end;  // This is one past the id of the shard's last sample.
  };

  const Shard& shard_of(std::int64_t id) const {
    return *std::ranges::upper_bound(shards_, id, {}, &Shard::end);
  }

  std::vector<Shard> shards_;
  std::vector<TarSample> samples_;
};

}  // namespace

bool holds_shards(const DataRequest& request) { return !shard_files(request).empty(); }

StoredData read_shards(const DataRequest& request) {
  std::vector<fs::path> paths;
  std::ranges::transform(shard_files(request), std::back_inserter(paths), &SplitFile::path);
  // A shard may lie beside the file that it was decompressed from.
  const auto is_copy = [all = paths](const fs::path& path) {
    return std::ranges::count(all, fs::path(path).replace_extension()) > 0;
  };
  std::erase_if(paths, is_copy);
  if (paths.empty()) throw no_evaluation_data(request.path);
  if (request.split == Split::kTrain) {
    check_other_splits(paths, request.read_options);
    check_left_out(request.path, kShardFiles, request.read_options, [&](const fs::path& file) {
      return std::ranges::count(paths, file) == 0 && !is_copy(file) &&
             file.extension() == paths.front().extension();
    });
  }
  auto shards = std::make_unique<Shards>();
  Labels labels(request.path.string(), Labels::From::kFiles);
  for (const fs::path& path : paths) shards->add(path, request, labels);
  request.read_options.mark_used("train_files eval_files path_column label_column");
  request.read_options.found(request.split, paths);
  Targets targets = to_targets(labels, request);
  shards->number(targets.column);
  return {decode_files(std::move(shards), request.decoding, request.path), std::move(targets)};
}

}  // namespace lockstep
