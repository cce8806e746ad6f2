#include <algorithm>

#include "loader/formats/labels.h"
#include "loader/formats/splits.h"
#include "loader/image/decode.h"
#include "loader/image/finder.h"

namespace lockstep {
namespace {

std::vector<fs::path> unsorted_paths(const DataRequest& request) {
  if (!request.read_options.predicts || request.split != Split::kEval) return {};
  std::vector<fs::path> paths = named_paths(request.path, Split::kEval, request.read_options);
  if (paths.empty())
    paths = {fs::is_directory(request.path) ? folder_of(request.path, Split::kEval).value_or(request.path)
                                            : request.path};
  std::erase_if(paths, [](const fs::path& path) {
    return fs::is_directory(path) ? std::ranges::none_of(list_folder(path).files, has_image_extension)
                                  : !has_image_extension(path.string());
  });
  return paths;
}

}  // namespace

bool holds_unsorted_images(const DataRequest& request) { return !unsorted_paths(request).empty(); }

StoredData read_unsorted_images(const DataRequest& request) {
  const std::vector<fs::path> paths = unsorted_paths(request);
  auto images = std::make_unique<PathList>("");
  for (const fs::path& path : paths) {
    if (fs::is_directory(path)) {
      for_each_image(path, ".", [&](const std::string& image) { images->add((path / image).string()); });
    } else {
      images->add(path.string());
    }
  }
  request.read_options.mark_used("train_files eval_files");
  request.read_options.found(request.split, paths);
  Targets targets = placeholder_targets(images->size(), request);
  return {decode_files(std::move(images), request.decoding, request.path), std::move(targets)};
}

}  // namespace lockstep
