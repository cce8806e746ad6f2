// A libFuzzer target for each parser of ours; FUZZ_TARGET names it. A parser may refuse its input as bad. Any
// other exception is a finding, as is whatever the sanitizers see.

#include <nlohmann/json.hpp>

#include <random>

#include "base/names.h"
#include "base/safetensors.h"
#include "base/text.h"
#include "job/manifest.h"
#include "launcher/hostfile.h"
#include "loader/formats/formats.h"
#include "loader/formats/npy.h"
#include "loader/image/decode.h"
#include "loader/points/cloud.h"
#include "loader/text/sentences.h"
#include "loader/text/token_file.h"
#include "proto/json.h"
#include "proto/layers.h"
#include "unit/scratch.h"
#include "worker/import/import.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

namespace lockstep {
namespace {

using nlohmann::json;

constexpr std::int64_t kMostElements = 1 << 20;

void read_all(const Array& array) {
  if (array.shape.empty() || count_elements(array.shape) == 0 || count_elements(array.shape) > kMostElements)
    return;
  std::vector<double> row(count_elements(array.shape) / array.shape[0]);
  for (std::int64_t id = 0; id < array.shape[0]; ++id) array.read_row(id, row.data());
}

const Scratch& scratch() {
  static const Scratch kFolder;
  return kFolder;
}

void put(const fs::path& name, std::string_view bytes) {
  OutputFile::create(scratch().path / name).write(bytes);
}

void hostfile(const std::string& bytes) {
  const Hosts hosts = parse_hostfile(decode_text(bytes, "hosts"), "hosts");
  parse_hostfile(to_hostfile(hosts), "again");
}

void overrides(const std::string& bytes) {
  if (bytes.find_first_of("=:") == std::string::npos) return;  // it would be taken for a file's name
  const std::string yaml = to_yaml(resolve_layers(parse_overrides(decode_text(bytes, "flags")), {}).values);
  try {
    parse_document(yaml, "params.yaml");
  } catch (const Error& error) {
    throw failure("what was accepted does not read back: {}", error.what());
  }
}

// The first byte is the length of the labels' file, which comes first.
void idx(const std::string& bytes) {
  if (bytes.empty()) return;
  const std::size_t cut = std::min<std::size_t>(1 + static_cast<unsigned char>(bytes[0]), bytes.size());
  put("train-labels-idx1-ubyte", bytes.substr(1, cut - 1));
  put("train-images-idx3-ubyte", bytes.substr(cut));
  const StoredData data = read_idx({scratch().path});
  Checksum checksum;
  data.images->add_to(checksum);
}

void npy(const std::string& bytes) {
  if (!read_npy_texts({bytes})) read_all(read_npy({bytes}));
}

void tokens(const std::string& bytes) { read_all(parse_raw_tokens({bytes}, {}, "tokens")); }

// The decoders that are not wholly a library's.
void image(const std::string& bytes) {
  Pixels pixels;
  if (bytes.starts_with("BM")) decode_bmp(bytes, pixels);
  if (bytes.starts_with("GIF8")) decode_gif(bytes, pixels);
  if (bytes.size() > 1 && bytes[0] == 'P' && bytes[1] >= '1' && bytes[1] <= '6') decode_pnm(bytes, pixels);
}

void list(const std::string& bytes) {
  put("a.png", "");
  put("train.csv", bytes);
  read_list({scratch().path});
}

void safetensors(const std::string& bytes) {
  for (const NamedArray& named : read_safetensors({bytes})) read_all(named.array);
}

// One JSON object stands for the archive: an entry is its own JSON, a text, or a number of zero bytes.
void pt2(const std::string& bytes) {
  const json archive = json::parse(bytes, nullptr, /*allow_exceptions=*/false);
  if (!archive.is_object()) return;
  ZipEntries entries;
  for (const auto& [name, entry] : archive.items()) {
    const auto text =
        std::make_shared<std::string>(entry.is_string() ? entry.get<std::string>() : entry.dump());
    if (entry.is_number_unsigned()) text->assign(entry.get<std::size_t>() % kMostElements, '\0');
    entries[name] = {*text, text};
  }
  for (const TensorSpec& spec : import_entries(entries).tensors) {
    if (spec.stored) read_all(*spec.stored);
  }
}

void points(const std::string& bytes) {
  if (bytes.starts_with('1')) parse_parts(bytes, "parts");
  const Cloud cloud = parse_cloud(bytes, "cloud");
  for (const auto& corners : cloud.triangles) {
    for (const std::int64_t corner : corners) checked_coordinate(cloud.points.at(corner)[0]);
  }
}

void conll(const std::string& bytes) {
  const TaggedText text =
      parse_conll(decode_text(bytes, "text"), bytes.size() % 2 == 0 ? "a.conllu" : "a.txt", {});
  const Sentences sentences(text, Lexicon::of(text, 0), {.length = 3, .word_dropout = 0.5});
  std::vector<std::byte> features(sentences.fields()[0].bytes());
  std::vector<std::byte> tags(sentences.fields()[1].bytes());
  for (std::int64_t id = 0; id < sentences.size(); ++id)
    sentences.read({id, 0}, {{features.data(), tags.data()}});
}

// Sealed anew, since no mutation would pass the checksum.
void manifest(const std::string& bytes) {
  if (Manifest parsed; from_json(bytes, parsed)) {
    const Manifest opened = open_manifest(seal_manifest(parsed));
    from_texts({opened.settings().begin(), opened.settings().end()});
  }
  open_manifest(bytes);
}

struct Target {
  std::string_view name;
  void (*run)(const std::string&);
};

const Target& target() {
  static constexpr auto kTargets = std::to_array<Target>({{"hostfile", hostfile},
                                                          {"overrides", overrides},
                                                          {"idx", idx},
                                                          {"npy", npy},
                                                          {"tokens", tokens},
                                                          {"image", image},
                                                          {"list", list},
                                                          {"safetensors", safetensors},
                                                          {"pt2", pt2},
                                                          {"points", points},
                                                          {"conll", conll},
                                                          {"manifest", manifest}});
  static const Target& kChosen =
      find_named(kTargets, "FUZZ_TARGET", environment_value("FUZZ_TARGET").value_or(""));
  return kChosen;
}

void collect(json& value, std::vector<json*>& all) {
  all.push_back(&value);
  if (!value.is_structured()) return;
  for (json& child : value) collect(child, all);
}

// Changing bytes would hardly ever leave a graph that parses, so this changes one value.
void mutate(json& document, std::minstd_rand& random) {
  std::vector<json*> all;
  collect(document, all);
  json& value = *all[random() % all.size()];
  const json* other = all[random() % all.size()];
  for (int tries = 0; tries < 8 && other->type() != value.type(); ++tries) other = all[random() % all.size()];
  if (value.is_structured() && !value.empty() && random() % 2 == 0) {
    value.erase(std::next(value.begin(), static_cast<std::ptrdiff_t>(random() % value.size())));
  } else if (value.is_number() && random() % 2 == 0) {
    value = ((std::int64_t{1} << (random() % 63)) * (random() % 4 == 0 ? -1 : 1)) -
            static_cast<std::int64_t>(random() % 2);
  } else {
    value = *other;
  }
}

}  // namespace
}  // namespace lockstep

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto run = lockstep::target().run;
  try {
    run({data, data + size});
  } catch (const lockstep::Error& error) {
    if (error.code() != lockstep::ExitCode::kBadInput) throw;
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t room,
                                               unsigned seed) {
  const std::string_view name = lockstep::target().name;
  if (name != "pt2" && (name != "manifest" || seed % 2 == 0)) return LLVMFuzzerMutate(data, size, room);
  auto document = nlohmann::json::parse(data, data + size, nullptr, /*allow_exceptions=*/false);
  if (document.is_discarded()) return LLVMFuzzerMutate(data, size, room);
  std::minstd_rand random(seed);
  lockstep::mutate(document, random);
  const std::string text = document.dump();
  if (text.size() > room) return size;
  std::ranges::copy(text, data);
  return text.size();
}
// NOLINTEND(readability-identifier-naming)
