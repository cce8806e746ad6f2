#pragma once

#include <functional>

#include "worker/data/fake_data.h"

namespace lockstep {

// SourceSettings say where one split's samples come from.
struct SourceSettings {
  std::string dataset;
  std::vector<std::string> added_datasets;  // A program has registered these names, and opens them itself.
  DataRequest files;
  bool path_given;  // Without a path, the demo set is generated.
  bool download;
  std::string download_url;  // A URL that is not empty names a mirror.
  bool fake;
  FakeRequest generated;  // The demo set takes its count from this request too.
  std::int64_t frames;    // per clip; 0 takes all frames
  std::function<void()> on_progress;
};

// Notes in the data summary that the split is generated, and not read.
void note_generated(const ReadOptions& read_options, Split split, const std::string& what);

// Returns images or arrays that are generated, downloaded, or read from files.
StoredData open_samples(const SourceSettings& source);
// Works like open_samples(), and also takes a folder of images without labels.
StoredData open_images(const SourceSettings& source);
StoredData open_video(const SourceSettings& source);

}  // namespace lockstep
