#include "loader/formats/tar_index.h"

#include <archive.h>
#include <archive_entry.h>
#include <fmt/ranges.h>

#include <array>
#include <cstring>
#include <limits>
#include <memory>

#include "base/checksum.h"
#include "base/error.h"
#include "base/input_file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "loader/formats/labels.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr std::size_t kBlockBytes = 512;
constexpr std::int64_t kMaxLabelBytes = 1 << 20;

struct Member {
  std::string name;
  std::int64_t offset;
  std::int64_t size;
};

void for_each_member(const fs::path& shard, const std::function<void(const Member&)>& visit) {
  const std::unique_ptr<archive, decltype(&archive_read_free)> tar(archive_read_new(), archive_read_free);
  const auto damaged = [&] {
    const char* why = archive_error_string(tar.get());
    return bad_input("cannot read {}: {}; a shard must be a whole tar file", shard.string(),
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

// Gathers each sample's members as they come.
class Scanner {
 public:
  Scanner(const fs::path& shard, const InputFile& file, const TarFields& fields)
      : shard_(shard), file_(file), fields_(fields) {}

  TarIndex scan() {
    for_each_member(shard_, [this](const Member& member) { take(member); });
    finish_sample();
    if (index_.samples.empty()) throw bad_input("{} holds no images with labels", shard_.string());
    return std::move(index_);
  }

 private:
  void take(const Member& member) {
    const std::size_t base = member.name.rfind('/') + 1;
    const std::size_t dot = member.name.find('.', base);
    if (dot == base || dot == std::string::npos) return;
    if (member.name.compare(0, dot, key_) != 0) finish_sample();
    key_ = member.name.substr(0, dot);
    if (!members_.try_emplace(to_lower(member.name.substr(dot + 1)), member).second)
      throw bad_input("{} holds {} twice", shard_.string(), member.name);
  }

  // Returns the member whose field is `name`, or ends in it.
  const Member* member_named(const std::string& name) const {
    const auto found = std::ranges::find_if(
        members_, [&](const auto& entry) { return ("." + entry.first).ends_with("." + to_lower(name)); });
    return found == members_.end() ? nullptr : &found->second;
  }

  const Member* image() const {
    if (!fields_.image.empty()) return member_named(fields_.image);
    const Member* found = nullptr;
    for (const auto& [field, member] : members_) {
      if (!has_image_extension(member.name)) continue;
      if (found != nullptr)
        throw bad_input("{}: the sample {} has more than one image; choose one, as in --path_column {}",
                        shard_.string(), key_, field);
      found = &member;
    }
    return found;
  }

  std::string text_of(const Member& member) const {
    if (member.size > kMaxLabelBytes)
      throw bad_input("{}: {} is too large for a label", shard_.string(), member.name);
    std::string text(member.size, '\0');
    file_.read(member.offset, text);
    return std::string(trim(
        decode_text(std::move(text), fmt::format("{}: {}", shard_.string(), member.name), fields_.encoding)));
  }

  std::optional<std::string> label() const {
    if (fields_.unlabelled) return "0";
    const Member* plain = member_named(fields_.label.empty() ? "cls" : fields_.label);
    const Member* document = member_named("json");
    if (plain != nullptr && plain != document) return text_of(*plain);
    if (document == nullptr) return std::nullopt;
    const std::string source = fmt::format("{}: {}", shard_.string(), document->name);
    const auto json = parse_json(text_of(*document), source);
    std::vector<std::string> keys{fields_.label};
    if (fields_.label.empty()) {
      keys.assign(kLabelNames.begin(), kLabelNames.end());
      keys.emplace_back("cls");
    }
    std::erase_if(keys, [&](const std::string& key) { return !json.contains(key); });
    if (keys.size() > 1 && keys.front() == "label") keys.resize(1);
    const auto& value = keys.size() == 1 ? json.at(keys.front()) : json;
    if (value.is_structured())
      throw bad_input("{}: cannot tell which key holds the label; name it with --label_column", source);
    return value.is_string() ? value.get<std::string>() : value.dump();
  }

  void finish_sample() {
    const Member* found = image();
    const bool labelled = member_named(fields_.label.empty() ? "cls" : fields_.label) != nullptr;
    const auto text = found != nullptr ? label() : std::nullopt;
    if (found != nullptr ? !text : labelled) {
      throw bad_input("{}: the sample {} has no {}; a sample's files must be neighbours (tar --sort=name)",
                      shard_.string(), key_,
                      found == nullptr ? "image" : ".cls or .json label, which --label_column may name");
    }
    if (found != nullptr && text) {
      const auto [place, fresh] = places_.try_emplace(text->empty() ? "NA" : *text, index_.labels.size());
      if (fresh) index_.labels.push_back(place->first);
      const auto size = std::min<std::int64_t>(found->size, std::numeric_limits<std::int32_t>::max());
      index_.samples.push_back({found->offset, static_cast<std::int32_t>(size), place->second});
    }
    members_.clear();
  }

  const fs::path& shard_;
  const InputFile& file_;
  const TarFields& fields_;
  std::string key_;
  std::map<std::string, Member> members_;  // These are the current sample's members, keyed by field.
  std::map<std::string, std::int32_t> places_;
  TarIndex index_;
};

// The stored form is the labels as a line of JSON, and then the samples' bytes.
std::string to_bytes(const TarIndex& index) {
  return (dump_json(index.labels) + "\n").append(bytes_of(std::span(index.samples)));
}

TarIndex index_from(std::string_view bytes) {
  const std::string_view samples = bytes.substr(bytes.find('\n') + 1);
  TarIndex index{
      std::vector<TarSample>(samples.size() / sizeof(TarSample)),
      parse_json(bytes.substr(0, bytes.size() - samples.size()), "an index").get<std::vector<std::string>>()};
  std::memcpy(index.samples.data(), samples.data(), index.samples.size() * sizeof(TarSample));
  return index;
}

}  // namespace

TarIndex index_tar(const fs::path& shard, const fs::path& cache_folder, const TarFields& fields) {
  const InputFile file(shard);
  const fs::path kept = cache_folder / (Checksum().add(fs::canonical(shard).string()).hex() + ".index");
  // The cached index is preceded by a checksum of itself and of all that it was made from.
  const auto seal_of = [&](std::string_view index) {
    return Checksum()
        .add(fmt::format("{} {} {} {} {}\n", file.stamp(), fields.image, fields.label, fields.unlabelled,
                         fields.encoding))
        .add(index)
        .hex();
  };
  const std::size_t seal_bytes = seal_of("").size();

  if (const auto stored = try_read_file(kept); stored && stored->size() > seal_bytes) {
    const std::string_view bytes = std::string_view(*stored).substr(seal_bytes);
    if (stored->starts_with(seal_of(bytes))) return index_from(bytes);
  }
  TarIndex index = Scanner(shard, file, fields).scan();
  try {
    make_folder(cache_folder);
    const std::string bytes = to_bytes(index);
    OutputFile::create(kept).write(seal_of(bytes) + bytes);
  } catch (const Error& error) {
    log::warn("{}; the shard will be indexed again at the next start", error.what());
  }
  return index;
}

std::string tar_member_at(const fs::path& shard, std::int64_t offset) {
  std::string name;
  for_each_member(shard, [&](const Member& member) {
    if (member.offset == offset) name = member.name;
  });
  return name;
}

}  // namespace lockstep
