#pragma once

#include <functional>

#include "worker/data/fake_data.h"

namespace lockstep {

// Where one split's samples come from.
struct SourceSettings {
  std::string dataset;
  std::vector<std::string> added_datasets;  // a program's own names, which it opens itself
  DataRequest files;
  bool path_given;  // otherwise the demo set is generated
  bool download;
  std::string download_url;  // a mirror, if not empty
  bool fake;
  FakeRequest generated;  // its count is the demo set's too
  std::int64_t frames;    // of a clip; 0 for all
  std::function<void()> on_progress;
};

// For the findings: the split is not read but made.
void note_generated(const ReadOptions& read_options, Split split, const std::string& what);

// Images or arrays: generated, downloaded, or read from files.
StoredData open_samples(const SourceSettings& source);
// The same, or else a folder of images without labels.
StoredData open_images(const SourceSettings& source);
StoredData open_video(const SourceSettings& source);

}  // namespace lockstep
