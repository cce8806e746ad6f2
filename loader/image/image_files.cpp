#include "loader/image/image_files.h"

#include <algorithm>
#include <array>
#include <future>
#include <optional>

#include "loader/image/cache.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 30;
constexpr std::size_t kPathBlockBytes = std::size_t{1} << 20;
constexpr std::int64_t kRangeProbes = 16;
constexpr std::uint8_t kBrightestOf12Bits = 16;  // This is 4095 in the upper 8 of 16 bits, after rounding.

class DecodedFiles : public ImageSource {
 public:
  DecodedFiles(std::unique_ptr<FileIndex> files, Decoding decoding, const fs::path& origin)
      : files_(std::move(files)), decoding_(std::move(decoding)) {
    if (decoding_.cache_side == 0) return;
    Checksum identity;
    DecodedFiles::add_to(identity.add(fs::canonical(origin).string()));
    cache_.emplace(decoding_.cache_folder / (identity.hex() + ".images"), decoding_.cache_side);
  }

  std::int64_t size() const override { return files_->size(); }
  bool decodes() const override { return true; }
  bool has_files() const override { return true; }
  std::string file_of(std::int64_t id) const override { return files_->file_of(id); }

  void add_to(Checksum& checksum) const override {
    files_->add_to(checksum);
    if (decoding_.upright) checksum.add("upright");
    if (decoding_.cache_side > 0) checksum.add(fmt::format("shrunk to {}", decoding_.cache_side));
  }

  void add_contents(Checksum& checksum) const override { files_->add_sizes_and_times(checksum); }

  bool loses_its_range() const override {
    bool found = false;
    Pixels storage;
    for (std::int64_t probe = 0; probe < kRangeProbes && size() > 0; ++probe) {
      const std::int64_t id = probe * size() / kRangeProbes;
      try {
        const ImageView image = decode(id, files_->open(id), {whole_image, 1}, storage).image;
        if (!image.had_16_bits ||
            std::ranges::max(std::span(image.pixels, image.shape.bytes())) > kBrightestOf12Bits)
          return false;
        found = true;
      } catch (const Error&) {
        continue;  // A bad file is reported when its turn comes.
      }
    }
    return found;
  }

  Patch read(std::int64_t id, const Framing& framing, Pixels& scratch) const override {
    try {
      const FileIndex::Entry entry = files_->open(id);
      if (!cache_) return decode(id, entry, framing, scratch);
      const ImageView image = cache_->fetch(id, entry.file.stamp(), scratch, [&](Pixels& storage) {
        return decode(id, entry, {whole_image, decoding_.cache_side}, storage);
      });
      return {image, framing.choose(image.shape)};
    } catch (const Error& error) {
      if (error.code() != ExitCode::kBadInput) throw;
      throw BadSample(error.what());
    }
  }

 private:
  Patch decode(std::int64_t id, const FileIndex::Entry& entry, const Framing& framing,
               Pixels& storage) const {
    if (entry.size > kMaxFileBytes)
      throw bad_input("{} is larger than the limit of {} bytes", files_->describe(id), kMaxFileBytes);
    thread_local std::string bytes;
    bytes.resize(entry.size);
    entry.file.read(entry.offset, bytes);
    try {
      return decode_image(bytes, framing, decoding_.upright, storage);
    } catch (const Error& error) {
      throw bad_input("cannot decode {}: {}", files_->describe(id), error.what());
    }
  }

  std::unique_ptr<FileIndex> files_;
  Decoding decoding_;
  std::optional<ImageCache> cache_;
};

}  // namespace

void PathList::add(std::string_view path) {
  if (blocks_.empty() || blocks_.back().size() + path.size() >= blocks_.back().capacity())
    blocks_.emplace_back().reserve(std::max(kPathBlockBytes, path.size() + 1));
  std::vector<char>& block = blocks_.back();
  starts_.push_back(block.data() + block.size());
  block.insert(block.end(), path.begin(), path.end());
  block.push_back('\0');
}

FileIndex::Entry PathList::open(std::int64_t id) const {
  InputFile file(root_ / starts_[id]);
  const std::int64_t bytes = file.size();
  return {std::move(file), 0, bytes};
}

void PathList::add_to(Checksum& checksum) const {
  for (const std::vector<char>& block : blocks_) checksum.add(bytes_of(std::span(block)));
}

void PathList::add_sizes_and_times(Checksum& checksum) const {
  // A file server has high latency, but answers many requests at once.
  constexpr std::size_t kThreads = 16;
  const auto of_share = [this](std::size_t share) {
    Checksum sum;
    for (std::size_t i = share; i < starts_.size(); i += kThreads) sum.add(size_and_time(root_ / starts_[i]));
    return sum.hex();
  };
  std::array<std::future<std::string>, kThreads> shares;
  for (std::size_t i = 0; i < kThreads; ++i) shares.at(i) = std::async(std::launch::async, of_share, i);
  for (auto& share : shares) checksum.add(share.get());
}

std::unique_ptr<ImageSource> decode_files(std::unique_ptr<FileIndex> files, const Decoding& decoding,
                                          const fs::path& origin) {
  return std::make_unique<DecodedFiles>(std::move(files), decoding, origin);
}

}  // namespace lockstep
