#include "worker/data/open.h"

#include "base/names.h"
#include "loader/download.h"
#include "loader/formats/generated.h"

namespace lockstep {
namespace {

constexpr std::int64_t kDemoClasses = 10;
constexpr std::int64_t kImagenetClasses = 1000;

// Returns the data set's usual number of classes, and throws for an unknown name.
std::int64_t usual_classes(const SourceSettings& source) {
  struct Known {
    std::string name;
    std::int64_t classes;
  };
  std::vector<Known> known{{"demo", kDemoClasses}, {"imagenet", kImagenetClasses}};
  for (const PublishedSet& set : published_sets()) known.push_back({set.name, set.classes});
  for (const std::string& added : source.added_datasets) known.push_back({added, 0});
  return find_named(known, "data set", source.dataset).classes;
}

StoredData generated(StoredData data, const SourceSettings& source, const std::string& what) {
  note_generated(source.files.read_options, source.files.split, what);
  if (data.images) source.files.read_options.mark_used("num_classes");
  return data;
}

}  // namespace

void note_generated(const ReadOptions& read_options, Split split, const std::string& what) {
  read_options.mark_used("generated_samples generated_eval_samples");
  read_options.summary->origins[split] = what;
}

StoredData open_samples(const SourceSettings& source) {
  const std::int64_t classes = usual_classes(source);
  if (source.download) {
    PublishedSet set = find_named(published_sets(), "data set to download", source.dataset);
    if (!source.download_url.empty()) set.url = source.download_url;
    download(set, source.files.path, source.on_progress);
  }
  if (source.fake) return generated(fake_samples(source.generated, classes), source, "noise");
  if (source.dataset != "demo" || source.path_given) return open_data(source.files, source.dataset);
  class_count(source.files, kDemoClasses);  // The call refuses a --num_classes that is too small.
  return generated(generate_digits(source.files.split, source.generated.count), source, "generated digits");
}

StoredData open_images(const SourceSettings& source) {
  StoredData data;
  if (!source.fake && !source.download) data.images = read_loose_images(source.files);
  if (!data.images) data = open_samples(source);
  if (data.arrays.size() == 1 && ImageArray::fits(data.arrays[0].values))
    data = {std::make_shared<ImageArray>(data.arrays[0].values)};
  if (data.images && !data.targets)
    data.targets = class_targets(std::vector<std::int32_t>(data.images->size()), 1);
  return data;
}

StoredData open_video(const SourceSettings& source) {
  return source.fake ? generated(fake_clips(source.generated, source.frames), source, "noise")
                     : read_clips(source.files, source.frames);
}

}  // namespace lockstep
