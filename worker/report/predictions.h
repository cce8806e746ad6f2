#pragma once

#include "base/files.h"
#include "worker/core/tensors.h"

namespace lockstep {

// Writes predictions.safetensors a batch at a time. The file appears only at commit(). If the samples' sizes
// differ, `predictions` is flat, and `shapes` has a row for each sample.
class PredictionFile {
 public:
  explicit PredictionFile(const fs::path& path);

  // Appends `rows`, which must be on the host.
  void add(const at::Tensor& rows);
  void commit();

 private:
  // A stretch is a run of consecutive samples of one shape.
  struct Stretch {
    Shape shape;
    std::int64_t samples;
  };

  AtomicFile file_;
  Element type_ = Element::kFloat32;
  std::vector<Stretch> stretches_;
};

// Writes predictions.csv a batch at a time. The file appears only at commit().
class PredictionTable {
 public:
  PredictionTable(const fs::path& path, std::vector<std::string> class_names, bool multi_label);

  // `probabilities` is [files, classes], on the host.
  void add(const std::vector<std::string>& files, const at::Tensor& probabilities);
  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  std::vector<std::string> class_names_;
  bool multi_label_;
};

}  // namespace lockstep
