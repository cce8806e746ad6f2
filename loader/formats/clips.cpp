#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "loader/formats/formats.h"
#include "loader/formats/npy.h"
#include "loader/formats/splits.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

// Cuts a clip into `frames` equal segments, and returns the middle of segment `frame`.
std::int64_t evenly(std::int64_t frame, std::int64_t frames, std::int64_t length) {
  return ((2 * frame) + 1) * length / (2 * frames);
}

Array frames_in(const fs::path& file) {
  try {
    Array array = read_npy(InputFile(file).map());
    if (!ImageArray::fits(array) || array.shape[0] == 0) {
      throw bad_input("expected uint8 [frames, height, width, 1 or 3], not {} {}", name_of(array.type),
                      array.shape);
    }
    return array;
  } catch (const Error& error) {
    throw BadSample(fmt::format("cannot read {}: {}", file.string(), error.what()));
  }
}

// Presents clips that are arrays of frames as one run of images.
class ArrayClips : public ImageSource {
 public:
  using Open = std::function<Array(std::int64_t clip)>;
  using AddContents = std::function<void(Checksum&)>;

  ArrayClips(std::int64_t clips, std::int64_t frames, Open open, std::string identity,
             AddContents add_contents)
      : clips_(clips),
        frames_(frames),
        open_(std::move(open)),
        identity_(std::move(identity)),
        add_contents_(std::move(add_contents)) {}

  std::int64_t size() const override { return clips_ * frames_; }
  bool decodes() const override { return true; }
  void add_to(Checksum& checksum) const override { checksum.add(identity_); }
  void add_contents(Checksum& checksum) const override { add_contents_(checksum); }

  Patch read(std::int64_t id, const Framing& framing, Pixels& scratch) const override {
    const ImageArray clip(open_(id / frames_));
    Pixels unpacked;
    Patch patch = clip.read(evenly(id % frames_, frames_, clip.size()), framing, unpacked);
    scratch.assign(patch.image.pixels,
                   patch.image.pixels + patch.image.shape.bytes());  // The mapping ends with `clip`.
    patch.image.pixels = scratch.data();
    return patch;
  }

 private:
  std::int64_t clips_;
  std::int64_t frames_;
  Open open_;
  std::string identity_;
  AddContents add_contents_;
};

StoredData read_stacked_clips(const DataRequest& request, std::int64_t frames) {
  StoredData data = read_arrays(request);
  const Column all = data.arrays.size() == 1 ? data.arrays[0] : Column();
  const auto open = [array = all.values](std::int64_t index) {
    Array clip = array;
    clip.bytes.remove_prefix(index * array.strides[0] * size_of(array.type));
    clip.shape.erase(clip.shape.begin());
    clip.strides.erase(clip.strides.begin());
    return clip;
  };
  if (all.values.shape.size() != 5 || !ImageArray::fits(open(0))) {
    throw bad_input("{} must hold the labels, and one array of uint8 [clips, frames, height, width, 1 or 3]",
                    request.path.string());
  }
  Checksum checksum;
  all.add_to(checksum);
  if (frames == 0) frames = all.values.shape[1];
  return {std::make_shared<ArrayClips>(all.size(), frames, open, checksum.hex(),
                                       std::bind_front(&Column::add_contents, all)),
          data.targets,
          {},
          frames};
}

// Collects the clips of class folders.
class ClipList {
 public:
  explicit ClipList(std::int64_t frames) : resampled_(frames > 0), frames_(frames) {}

  std::int64_t add_class(const fs::path& root, const std::string& name) {
    if (!images_) images_ = std::make_unique<PathList>(root_ = root);
    const Listing listing = list_folder(root / name);
    for (const std::string& clip : listing.folders) add_folder(fmt::format("{}/{}", name, clip));
    for (const std::string& file : listing.files) {
      if (!to_lower(file).ends_with(".npy")) continue;
      arrays_.push_back(fmt::format("{}/{}", name, file));
      note_length(arrays_.back(), frames_in(root / arrays_.back()).shape[0]);
    }
    if (std::exchange(clips_before_, clips_) == clips_ && !listing.files.empty()) {
      throw bad_input(
          "{} holds no clips: expected a folder of frames or an .npy file for each; video files are not read",
          (root / name).string());
    }
    return clips_;
  }

  StoredData finish(Targets targets, const Decoding& decoding) {
    if (arrays_.empty())
      return {decode_files(std::move(images_), decoding, root_), std::move(targets), {}, frames_};
    if (images_->size() > 0) throw bad_input("{} mixes folders of frames with .npy clips", root_.string());
    const auto open = [root = root_, files = arrays_](std::int64_t clip) {
      return frames_in(root / files[clip]);
    };
    const auto add_contents = [root = root_, files = arrays_](Checksum& checksum) {
      for (const std::string& file : files) checksum.add(size_and_time(root / file));
    };
    return {std::make_shared<ArrayClips>(clips_, frames_, open, fmt::format("{}", fmt::join(arrays_, "\n")),
                                         add_contents),
            std::move(targets),
            {},
            frames_};
  }

 private:
  void add_folder(const std::string& clip) {
    std::vector<std::string> files = list_folder(root_ / clip).files;
    std::erase_if(files, std::not_fn(has_image_extension));
    if (files.empty()) throw bad_input("{} holds no frames", (root_ / clip).string());
    // Names are sorted as versions, so that frame 2 comes before frame 10.
    std::ranges::sort(files, [](const std::string& a, const std::string& b) {
      return ::strverscmp(a.c_str(), b.c_str()) < 0;
    });
    note_length(clip, std::ssize(files));
    for (std::int64_t frame = 0; frame < frames_; ++frame)
      images_->add(fmt::format("{}/{}", clip, files[evenly(frame, frames_, std::ssize(files))]));
  }

  void note_length(const std::string& clip, std::int64_t length) {
    if (clips_++ == 0) first_ = clip;
    if (frames_ == 0) frames_ = length;
    if (resampled_ || length == frames_) return;
    throw bad_input("{} has {}, but {} has {}; --num_frames takes as many from each", (root_ / clip).string(),
                    count_of(length, "frame"), first_, frames_);
  }

  bool resampled_;
  std::int64_t frames_;
  std::int64_t clips_ = 0;
  std::int64_t clips_before_ = 0;  // This many clips came before the current class.
  fs::path root_;
  std::string first_;
  std::unique_ptr<PathList> images_;
  std::vector<std::string> arrays_;
};

}  // namespace

StoredData read_clips(const DataRequest& request, std::int64_t frames) {
  require_data(request.path);
  if (!fs::is_directory(request.path))
    throw bad_input("{} is a file; clips lie in folders", request.path.string());
  if (holds_arrays(request) || holds_arrays(request.for_split(Split::kTrain)))
    return read_stacked_clips(request, frames);
  DataRequest numbered = request;
  if (request.split == Split::kEval && !request.known && !request.read_options.summary->classes &&
      holds_class_folders(request.for_split(Split::kTrain))) {
    DataRequest training = request.for_split(Split::kTrain);
    training.read_options.summary = std::make_shared<DataSummary>();
    const Targets targets = walk_class_folders(
        training, [count = 0](const fs::path&, const std::string&) mutable { return ++count; });
    numbered.known = {targets.classes, targets.class_names};
  }
  ClipList clips(frames);
  Targets targets = walk_class_folders(numbered, std::bind_front(&ClipList::add_class, &clips));
  return clips.finish(std::move(targets), request.decoding);
}

}  // namespace lockstep
