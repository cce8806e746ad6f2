#pragma once

#include "base/files.h"
#include "loader/dataset.h"

namespace lockstep {

// The shapes of one split.
struct ShapeList {
  struct Entry {
    std::string points;  // relative to the root
    std::string parts;   // likewise; empty in ModelNet
    std::int32_t category;
  };

  fs::path root;  // empty for noise
  std::vector<std::string> categories;
  std::vector<Entry> entries;
};

// ShapeNet-part's layout, ModelNet's <class>/{train,test}/ folders, or its lists trainval.txt and test.txt.
// `chosen` are the categories to keep; all when it is empty.
ShapeList list_shapes(const fs::path& root, Split split, const std::vector<std::string>& chosen);

// For each category, the largest part number in its shapes' files.
std::vector<std::int64_t> count_parts(const ShapeList& shapes);

}  // namespace lockstep
