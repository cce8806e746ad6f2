#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/files.h"
#include "loader/formats/formats.h"

namespace lockstep {
namespace {

constexpr ImageShape kShape{32, 32, 3};
constexpr std::size_t kPlane = std::size_t{32} * 32;

struct Variant {
  std::vector<std::string> train_files;
  std::string test_file;
  std::size_t label_bytes;  // CIFAR-100 has a coarse label before the fine one.
  std::int64_t classes;

  bool is_in(const fs::path& folder) const {
    return fs::exists(folder / test_file) || std::ranges::any_of(train_files, [&](const std::string& name) {
             return fs::exists(folder / name);
           });
  }
};

Variant cifar10() {
  return {
      {"data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin", "data_batch_4.bin", "data_batch_5.bin"},
      "test_batch.bin",
      1,
      10};
}

Variant cifar100() { return {{"train.bin"}, "test.bin", 2, 100}; }

}  // namespace

bool holds_cifar(const DataRequest& request) {
  return cifar10().is_in(request.path) || cifar100().is_in(request.path);
}

StoredData read_cifar(const DataRequest& request) {
  const Variant variant = cifar10().is_in(request.path) ? cifar10() : cifar100();
  const auto names = request.split == Split::kTrain ? variant.train_files : std::vector{variant.test_file};
  const std::int64_t classes = request.classes > 0 ? request.classes : variant.classes;
  const std::size_t record_bytes = variant.label_bytes + kShape.bytes();

  Pixels pixels;
  std::vector<std::int32_t> labels;
  std::vector<fs::path> paths;
  for (const std::string& name : names) {
    const fs::path& path = paths.emplace_back(request.path / name);
    const std::string bytes = read_file(path);
    if (bytes.empty() || bytes.size() % record_bytes != 0) {
      throw bad_input("{} is truncated: its {} bytes are not whole records of {}", path.string(),
                      bytes.size(), record_bytes);
    }
    const std::size_t records = bytes.size() / record_bytes;
    pixels.reserve(names.size() * records * kShape.bytes());
    for (std::size_t i = 0; i < records; ++i) {
      const auto* planes =
          reinterpret_cast<const std::uint8_t*>(bytes.data()) + (i * record_bytes) + variant.label_bytes;
      check_label(labels.emplace_back(planes[-1]), classes, path, i);
      pixels.resize(pixels.size() + kShape.bytes());
      std::uint8_t* out = &pixels[pixels.size() - kShape.bytes()];
      for (std::size_t at = 0; at < kShape.bytes(); ++at) out[at] = planes[((at % 3) * kPlane) + (at / 3)];
    }
  }
  request.read_options.mark_used("num_classes");
  request.read_options.found(request.split, paths);
  return {std::make_shared<ImageArray>(kShape, std::move(pixels)), class_targets(std::move(labels), classes)};
}

}  // namespace lockstep
