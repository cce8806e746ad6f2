#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

struct PublishedSet {
  struct File {
    std::string name;
    std::string md5;                   // as published
    std::string content_md5;           // Mirrors recompress, so a gzip file's content has a checksum too.
    std::vector<std::string> members;  // Only these files of an archive are kept.
  };

  std::string name;
  std::string url;
  std::string subfolder;  // The archive, or torchvision, puts the files here.
  std::int64_t classes;
  std::vector<File> files;
};

std::span<const PublishedSet> published_sets();

// Fetches what `folder` lacks of `set`. Processes that share the folder take turns, so each file is
// fetched once, and a file appears only when it has passed its checksum. `on_progress` is called while
// bytes arrive or another process holds the turn.
void download(const PublishedSet& set, const std::filesystem::path& folder,
              const std::function<void()>& on_progress);

}  // namespace lockstep
