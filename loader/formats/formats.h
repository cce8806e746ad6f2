#pragma once

#include <filesystem>
#include <memory>

#include "loader/dataset.h"
#include "loader/image/source.h"

namespace lockstep {

struct ImageRequest {
  std::filesystem::path folder;
  Split split = Split::kTrain;
  std::int64_t classes = 0;  // 0 takes the format's own count
};

// Recognises the format in `folder`, or in the subfolder where its publisher's archive or torchvision puts
// it. `dataset` picks the subfolder when several sets share a folder.
std::unique_ptr<ImageSource> open_images(ImageRequest request, std::string_view dataset);

// Each format: whether any of its files are in a folder, and its reader.
bool holds_idx(const std::filesystem::path& folder);
std::unique_ptr<ImageSource> read_idx(const ImageRequest& request);

bool holds_cifar(const std::filesystem::path& folder);
std::unique_ptr<ImageSource> read_cifar(const ImageRequest& request);

bool holds_class_folders(const std::filesystem::path& folder);
std::unique_ptr<ImageSource> read_class_folders(const ImageRequest& request);

// Throws bad input that names the file and the sample.
void check_label(std::int64_t label, std::int64_t classes, const std::filesystem::path& file,
                 std::size_t sample);

}  // namespace lockstep
