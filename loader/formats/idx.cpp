#include <zlib.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/files.h"
#include "loader/formats/formats.h"

namespace lockstep {
namespace {

constexpr std::uint8_t kUnsignedByte = 0x08;
constexpr std::int64_t kDefaultClasses = 10;  // IDX stores no count; MNIST and Fashion-MNIST have ten.
constexpr std::size_t kMaxBytes = std::size_t{1} << 36;
constexpr std::size_t kMaxDeflateRatio = 1032;

// Reads plain and gzip files alike.
class IdxReader {
 public:
  explicit IdxReader(const fs::path& path)
      : name_(path.string()), file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (!file_) throw bad_input("cannot read {}: {}", name_, describe_errno());
    gzbuffer(file_.get(), 1 << 17);
    capacity_ =
        std::min(kMaxBytes, fs::file_size(path) * (gzdirect(file_.get()) != 0 ? 1 : kMaxDeflateRatio));
  }

  std::vector<std::size_t> read_header(unsigned lowest_rank, unsigned highest_rank,
                                       std::string_view content) {
    const Pixels magic = read(4);
    if (magic[0] != 0 || magic[1] != 0) throw bad_input("{} is not an IDX file", name_);
    if (magic[2] != kUnsignedByte)
      throw bad_input("{} has element type {:#04x}; only unsigned bytes are read", name_, magic[2]);
    if (magic[3] < lowest_rank || magic[3] > highest_rank) {
      throw bad_input("{} has {} dimensions, so it does not hold {}", name_, magic[3], content);
    }
    std::vector<std::size_t> extents(magic[3]);
    for (std::size_t& extent : extents) {
      for (const std::uint8_t byte : read(4)) extent = (extent << 8) | byte;
      if (extent == 0) throw bad_input("{} is empty", name_);
    }
    return extents;
  }

  Pixels read_body(const std::vector<std::size_t>& extents) {
    std::size_t count = 1;
    for (const std::size_t extent : extents) {
      if (extent > capacity_ / count) throw truncated();
      count *= extent;
    }
    Pixels body = read(count);
    // Reading past the end is also what makes zlib verify the checksum.
    if (gzgetc(file_.get()) != -1) throw bad_input("{} is longer than its header says", name_);
    check_stream();
    return body;
  }

 private:
  Error truncated() const { return bad_input("{} is truncated", name_); }

  void check_stream() {
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_BUF_ERROR) throw truncated();
    if (status == Z_ERRNO) throw bad_input("cannot read {}: {}", name_, describe_errno());
    if (status != Z_OK) throw bad_input("{} is damaged: it does not decompress", name_);
  }

  // Reads in pieces, so that a header that overstates the size touches no more memory than the file fills.
  Pixels read(std::size_t count) {
    Pixels bytes;
    bytes.reserve(std::min(count, std::size_t{1} << 30));
    while (bytes.size() < count) {
      const std::size_t piece = std::min(count - bytes.size(), std::size_t{1} << 20);
      bytes.resize(bytes.size() + piece);
      const std::size_t got = gzfread(bytes.data() + bytes.size() - piece, 1, piece, file_.get());
      check_stream();
      if (got != piece) throw truncated();
    }
    return bytes;
  }

  std::string name_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
  std::size_t capacity_ = 0;
};

// Some unpackers write "images.idx3" for "images-idx3".
std::optional<fs::path> find_file(const fs::path& folder, std::string_view stem, int rank) {
  for (const char separator : {'-', '.'}) {
    for (const std::string_view suffix : {"", ".gz"}) {
      fs::path path = folder / fmt::format("{}{}idx{}-ubyte{}", stem, separator, rank, suffix);
      if (fs::is_regular_file(path)) return path;
    }
  }
  return std::nullopt;
}

fs::path require_file(const DataRequest& request, std::string_view content, int rank) {
  const std::string stem = fmt::format("{}-{}", request.split == Split::kTrain ? "train" : "t10k", content);
  if (auto path = find_file(request.path, stem, rank)) return *path;
  throw bad_input("{}-idx{}-ubyte[.gz] is missing", (request.path / stem).string(), rank);
}

}  // namespace

bool holds_idx(const DataRequest& request) {
  const fs::path& folder = request.path;
  return std::ranges::any_of(std::array<std::string, 2>{"train", "t10k"}, [&](const std::string& split) {
    return find_file(folder, split + "-images", 3) || find_file(folder, split + "-labels", 1);
  });
}

StoredData read_idx(const DataRequest& request) {
  const fs::path image_path = require_file(request, "images", 3);
  const fs::path label_path = require_file(request, "labels", 1);
  request.read_options.mark_used("num_classes");
  request.read_options.found(request.split, {image_path, label_path});
  IdxReader image_file(image_path);
  IdxReader label_file(label_path);
  const auto extents = image_file.read_header(3, 4, "images");
  const Pixels labels = label_file.read_body(label_file.read_header(1, 1, "labels"));
  if (labels.size() != extents[0]) {
    throw bad_input("{} has {} images, but {} has {} labels", image_path.string(), extents[0],
                    label_path.string(), labels.size());
  }
  const std::size_t channels = extents.size() == 4 ? extents[3] : 1;
  if ((channels != 1 && channels != 3) || std::max(extents[1], extents[2]) > 65535) {
    throw bad_input("{}: {}x{}x{} is not a grey or RGB image", image_path.string(), extents[1], extents[2],
                    channels);
  }
  const std::int64_t classes = request.classes > 0 ? request.classes : kDefaultClasses;
  for (std::size_t i = 0; i < labels.size(); ++i) check_label(labels[i], classes, label_path, i);

  const ImageShape shape{static_cast<int>(extents[1]), static_cast<int>(extents[2]),
                         static_cast<int>(channels)};
  return {std::make_shared<ImageArray>(shape, image_file.read_body(extents)),
          class_targets({labels.begin(), labels.end()}, classes)};
}

}  // namespace lockstep
