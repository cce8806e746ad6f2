#include "worker/report/tensorboard.h"

#include <crc32c/crc32c.h>
#include <fmt/format.h>

#include <bit>
#include <cstring>
#include <map>
#include <set>

#include "base/time.h"
#include "proto/event.pb.h"

namespace lockstep {
namespace {

constexpr std::string_view kFilePrefix = "events.out.tfevents.";
constexpr std::size_t kHeadBytes = 12;  // A record is: length, its checksum, payload, its checksum.
constexpr std::size_t kTailBytes = 4;

std::string with_checksum(std::string_view bytes) {
  const std::uint32_t masked = std::rotr(crc32c::Crc32c(bytes.data(), bytes.size()), 15) + 0xa282ead8;
  return std::string(bytes).append(bytes_of(std::span(&masked, 1)));
}

std::string framed(std::string_view payload) {
  const std::uint64_t length = payload.size();
  return with_checksum(bytes_of(std::span(&length, 1))) + with_checksum(payload);
}

std::string stamped(tensorboard::Event event) {
  event.set_wall_time(unix_time());
  return framed(event.SerializeAsString());
}

// Records are keyed by step and first tag, so that a kill before the old files are deleted doubles nothing.
using Records = std::map<std::pair<std::int64_t, std::string>, std::string>;

// Adds the records that `cut` keeps to `kept`, and stops at the first torn one.
void collect(std::string_view file, const LogCut& cut, Records& kept) {
  while (file.size() >= kHeadBytes + kTailBytes) {
    std::uint64_t length = 0;
    std::memcpy(&length, file.data(), sizeof length);
    const std::string_view payload = file.substr(kHeadBytes, length);
    std::string record = framed(payload);
    tensorboard::Event event;
    if (!file.starts_with(record) || !event.ParseFromString(payload)) return;
    file.remove_prefix(record.size());
    if (event.summary().value().empty()) continue;
    const std::string& tag = event.summary().value(0).tag();
    if (cut.keeps(event.step(), tag.ends_with(kEvaluationTagSuffix)))
      kept[{event.step(), tag}] = std::move(record);
  }
}

OutputFile start_file(const fs::path& folder, const std::optional<LogCut>& cut) {
  make_folder(folder);
  tensorboard::Event version;
  version.set_file_version("brain.Event:2");
  std::string content = stamped(version);

  std::set<fs::path> replaced;
  if (cut) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      if (entry.path().filename().string().starts_with(kFilePrefix)) replaced.insert(entry.path());
    }
    // A START event at step 0 makes a running TensorBoard forget the older files.
    tensorboard::Event restart;
    restart.mutable_session_log()->set_status(tensorboard::SessionLog::START);
    content += stamped(restart);
    Records kept;
    for (const fs::path& path : replaced) collect(read_file(path), *cut, kept);
    for (const auto& entry : kept) content += entry.second;
  }

  const fs::path path = folder / fmt::format("{}{:.6f}.lockstep", kFilePrefix, unix_time());
  write_atomically(path, content);
  for (const fs::path& old : replaced) fs::remove(old);
  return OutputFile::append_to(path);
}

}  // namespace

TensorBoardWriter::TensorBoardWriter(const fs::path& folder, const std::optional<LogCut>& cut)
    : file_(start_file(folder, cut)) {}

void TensorBoardWriter::write(std::int64_t step, const std::vector<Scalar>& scalars) {
  tensorboard::Event event;
  event.set_step(step);
  for (const auto& [tag, number] : scalars) {
    tensorboard::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(static_cast<float>(number));
  }
  file_.write(stamped(event));
}

void TensorBoardWriter::write(std::int64_t step, const std::string& tag, ImageShape shape,
                              const std::string& png) {
  tensorboard::Event event;
  event.set_step(step);
  tensorboard::Summary::Value& value = *event.mutable_summary()->add_value();
  value.set_tag(tag);
  tensorboard::Summary::Image& image = *value.mutable_image();
  image.set_height(shape.height);
  image.set_width(shape.width);
  image.set_colorspace(shape.channels);
  image.set_encoded_image_string(png);
  file_.write(stamped(event));
}

}  // namespace lockstep
