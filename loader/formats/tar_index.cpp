#include "loader/formats/tar_index.h"

#include <archive.h>
#include <archive_entry.h>

#include <array>
#include <cstring>
#include <limits>
#include <memory>

#include "base/checksum.h"
#include "base/error.h"
#include "base/input_file.h"
#include "base/log.h"
#include "base/text.h"
#include "loader/dataset.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr std::size_t kBlockBytes = 512;
constexpr std::int64_t kMaxLabelBytes = 32;

struct Member {
  std::string name;
  std::int64_t offset;
  std::int64_t size;
};

void for_each_member(const fs::path& shard, const std::function<void(const Member&)>& visit) {
  const std::unique_ptr<archive, decltype(&archive_read_free)> tar(archive_read_new(), archive_read_free);
  const auto damaged = [&] {
    const char* why = archive_error_string(tar.get());
    return bad_input("cannot read {}: {}; a shard must be a whole, uncompressed tar file", shard.string(),
                     why != nullptr ? why : "it is damaged");
  };
  archive_read_support_format_tar(tar.get());
  if (archive_read_open_filename(tar.get(), shard.c_str(), 8 * kBlockBytes) != ARCHIVE_OK) throw damaged();
  const auto file_size = static_cast<std::int64_t>(fs::file_size(shard));
  std::int64_t end = 0;
  archive_entry* entry = nullptr;
  for (int status = 0; (status = archive_read_next_header(tar.get(), &entry)) != ARCHIVE_EOF;) {
    const char* name =
        status == ARCHIVE_OK || status == ARCHIVE_WARN ? archive_entry_pathname(entry) : nullptr;
    if (name == nullptr) throw damaged();
    const Member member{name, archive_filter_bytes(tar.get(), 0), archive_entry_size(entry)};
    if (member.size > file_size - member.offset)
      throw bad_input("{} is truncated in {}", shard.string(), name);
    end = member.offset + member.size;
    if (archive_entry_filetype(entry) == AE_IFDIR) continue;
    if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry) != nullptr ||
        archive_entry_sparse_count(entry) > 0)
      throw bad_input("{}: {} is not a plain file; pack with --dereference --hard-dereference",
                      shard.string(), name);
    visit(member);
  }
  // libarchive takes a file that stops between two members for a whole one.
  if (file_size < end + std::int64_t{kBlockBytes})
    throw bad_input("{} is truncated: it has no end marker", shard.string());
}

std::int32_t read_label(const InputFile& file, const Member& member, const fs::path& shard) {
  std::string text(std::min(member.size, kMaxLabelBytes), '\0');
  file.read(member.offset, text);
  const auto label = parse_number<std::int32_t>(trim(text));
  if (!label || *label < 0 || *label >= kMaxClasses || member.size > kMaxLabelBytes)
    throw bad_input("{}: {} does not hold a class number", shard.string(), member.name);
  return *label;
}

std::vector<TarSample> scan(const fs::path& shard, const InputFile& file) {
  constexpr TarSample kEmpty{-1, 0, -1};
  std::vector<TarSample> samples;
  std::string key;
  TarSample sample = kEmpty;
  const auto finish = [&] {
    if ((sample.offset < 0) != (sample.label < 0)) {
      throw bad_input("{}: the sample {} has no {}; a sample's files must be neighbours (tar --sort=name)",
                      shard.string(), key, sample.offset < 0 ? "image" : ".cls label");
    }
    if (sample.offset >= 0) samples.push_back(sample);
    sample = kEmpty;
  };
  for_each_member(shard, [&](const Member& member) {
    const std::size_t base = member.name.rfind('/') + 1;
    const std::size_t dot = member.name.find('.', base);
    if (dot == base || dot == std::string::npos) return;
    if (member.name.compare(0, dot, key) != 0) finish();
    key = member.name.substr(0, dot);
    if (to_lower(member.name).ends_with(".cls")) sample.label = read_label(file, member, shard);
    if (!has_image_extension(member.name)) return;
    if (sample.offset >= 0) throw bad_input("{}: the sample {} has more than one image", shard.string(), key);
    sample.offset = member.offset;
    sample.size = static_cast<std::int32_t>(
        std::min<std::int64_t>(member.size, std::numeric_limits<std::int32_t>::max()));
  });
  finish();
  if (samples.empty()) throw bad_input("{} holds no images with .cls labels", shard.string());
  return samples;
}

}  // namespace

std::vector<TarSample> index_tar(const fs::path& shard, const fs::path& cache_folder) {
  const InputFile file(shard);
  const fs::path kept = cache_folder / (Checksum().add(fs::canonical(shard).string()).hex() + ".index");
  // The index follows a checksum of itself and of the shard's stamp.
  const auto seal_of = [&](std::string_view index) {
    return Checksum().add(std::to_string(file.stamp())).add(index).hex();
  };
  const std::size_t seal_bytes = seal_of("").size();

  if (const auto stored = try_read_file(kept); stored && stored->size() > seal_bytes) {
    const std::string_view index = std::string_view(*stored).substr(seal_bytes);
    if (stored->starts_with(seal_of(index))) {
      std::vector<TarSample> samples(index.size() / sizeof(TarSample));
      std::memcpy(samples.data(), index.data(), samples.size() * sizeof(TarSample));
      return samples;
    }
  }
  std::vector<TarSample> samples = scan(shard, file);
  try {
    make_folder(cache_folder);
    const std::string_view index = bytes_of(std::span(samples));
    OutputFile::create(kept).write(seal_of(index).append(index));
  } catch (const Error& error) {
    log::warn("{}; the shard will be indexed again at the next start", error.what());
  }
  return samples;
}

std::string tar_member_at(const fs::path& shard, std::int64_t offset) {
  std::string name;
  for_each_member(shard, [&](const Member& member) {
    if (member.offset == offset) name = member.name;
  });
  return name;
}

}  // namespace lockstep
