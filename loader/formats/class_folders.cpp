#include <algorithm>
#include <array>
#include <span>

#include "base/checksum.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "loader/formats/formats.h"
#include "loader/image/jpeg.h"

namespace lockstep {
namespace {

constexpr std::size_t kMaxFileBytes = std::size_t{1} << 30;
constexpr int kMaxDepth = 16;  // ends a cycle of links
constexpr std::array<std::string_view, 2> kJpegExtensions{".jpg", ".jpeg"};
// torchvision would train on these, so passing over them would change the data in silence.
constexpr std::array<std::string_view, 7> kOtherImageExtensions{".png", ".ppm",  ".bmp", ".pgm",
                                                                ".tif", ".tiff", ".webp"};

struct Listing {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};

Listing list_sorted(const fs::path& folder) {
  Listing listing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename().string();
    if (name.starts_with('.') || name == "__MACOSX") continue;
    (entry.is_directory() ? listing.folders : listing.files).push_back(std::move(name));
  }
  std::ranges::sort(listing.folders);
  std::ranges::sort(listing.files);
  return listing;
}

class ClassFolders : public ImageSource {
 public:
  ClassFolders(fs::path root, const std::vector<std::string>& class_names, std::int64_t classes)
      : root_(std::move(root)), classes_(classes) {
    for (const std::string& name : list_sorted(root_).folders) {
      const auto known = std::ranges::lower_bound(class_names, name);
      if (known == class_names.end() || *known != name) {
        throw bad_input("{} is a class that the training set does not have", (root_ / name).string());
      }
      const std::size_t before = labels_.size();
      add_images(name, static_cast<std::int32_t>(known - class_names.begin()), 0);
      if (labels_.size() == before) throw bad_input("{} holds no JPEG images", (root_ / name).string());
    }
    if (labels_.empty()) throw bad_input("{} holds no class folders", root_.string());
  }

  std::int64_t size() const override { return std::ssize(labels_); }
  std::int64_t classes() const override { return classes_; }
  std::int64_t label(std::int64_t id) const override { return labels_[id]; }
  bool decodes() const override { return true; }

  // Of the names alone: reading every file at each start would take as long as an epoch.
  std::string fingerprint() const override {
    return Checksum().add(names_).add(bytes_of(std::span(labels_))).hex();
  }

  ImageView image(std::int64_t id, Pixels& scratch) const override {
    const fs::path path = root_ / &names_[name_offsets_[id]];
    const std::string bytes = read_file(path, kMaxFileBytes);
    try {
      return decode_jpeg(bytes, scratch);
    } catch (const Error& error) {
      throw bad_input("cannot decode {}: {}", path.string(), error.what());
    }
  }

 private:
  void add_images(const std::string& folder, std::int32_t label, int depth) {
    if (depth > kMaxDepth)
      throw bad_input("{} is nested more than {} deep", (root_ / folder).string(), kMaxDepth);
    const Listing listing = list_sorted(root_ / folder);
    for (const std::string& file : listing.files) {
      const std::string extension = to_lower(fs::path(file).extension().string());
      if (std::ranges::count(kOtherImageExtensions, extension) > 0) {
        throw bad_input("{}: class folders may hold JPEG images only", (root_ / folder / file).string());
      }
      if (std::ranges::count(kJpegExtensions, extension) == 0) continue;
      name_offsets_.push_back(names_.size());
      names_.append(folder).append("/").append(file).push_back('\0');
      labels_.push_back(label);
    }
    for (const std::string& child : listing.folders)
      add_images(fmt::format("{}/{}", folder, child), label, depth + 1);
  }

  fs::path root_;
  std::int64_t classes_;
  std::string names_;  // one allocation for all paths, each ended by a zero
  std::vector<std::size_t> name_offsets_;
  std::vector<std::int32_t> labels_;
};

fs::path split_folder(const ImageRequest& request) {
  if (request.split == Split::kTrain) return request.folder / "train";
  for (const char* name : {"val", "test"}) {
    if (fs::is_directory(request.folder / name)) return request.folder / name;
  }
  throw bad_input("{} has neither val/ nor test/; add one, or pass --mode train", request.folder.string());
}

}  // namespace

bool holds_class_folders(const fs::path& folder) { return fs::is_directory(folder / "train"); }

std::unique_ptr<ImageSource> read_class_folders(const ImageRequest& request) {
  const auto names = list_sorted(request.folder / "train").folders;
  if (request.classes > 0 && request.classes < std::ssize(names)) {
    throw bad_input("{} has {} classes, but --num_classes is {}", (request.folder / "train").string(),
                    names.size(), request.classes);
  }
  return std::make_unique<ClassFolders>(split_folder(request), names,
                                        std::max(request.classes, std::ssize(names)));
}

}  // namespace lockstep
