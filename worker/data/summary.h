#pragma once

#include "loader/columns.h"
#include "loader/image/image_dataset.h"
#include "loader/read_options.h"
#include "worker/data/splits.h"

// What a start says that it has understood of its data.
namespace lockstep {

// A line for each split, and one for what else lies in `folder`.
void log_splits(const Datasets& datasets, bool held_out, const DataSummary& summary, const fs::path& folder);

// "3 classes: ant (8), bee (8), fly (7)". `counts` and `names` are by class; `names` may be shorter.
void log_classes(const std::vector<std::int64_t>& counts, const std::vector<std::string>& names,
                 std::string_view noun = "classes");
// The samples of each class.
std::vector<std::int64_t> count_classes(const Targets& targets);
// What a sample's target says, for people: its classes, or its first values.
std::string describe_target(std::span<const double> target, std::int64_t classes,
                            const std::vector<std::string>& names);

std::string describe_augmentation(const Augmentation& augmentation);

}  // namespace lockstep
