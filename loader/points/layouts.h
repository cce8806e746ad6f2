#pragma once

#include "base/files.h"
#include "loader/dataset.h"

namespace lockstep {

// Lists the shapes of one split.
struct ShapeList {
  struct Entry {
    std::string points;  // relative to the root
    std::string parts;   // relative to the root; empty in ModelNet
    std::int32_t category;
  };

  fs::path root;  // The root is empty for generated noise.
  std::vector<std::string> categories;
  std::vector<Entry> entries;
  std::string encoding;
};

// Reads ShapeNet-part's layout, ModelNet's <class>/{train,test}/ folders, or its trainval.txt and test.txt.
// `chosen` names the categories to keep; if it is empty, all are kept.
ShapeList list_shapes(const fs::path& root, Split split, const std::vector<std::string>& chosen,
                      const std::string& encoding);

// Returns, for each category, the largest part number in its shapes' files.
std::vector<std::int64_t> count_parts(const ShapeList& shapes);

}  // namespace lockstep
