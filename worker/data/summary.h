#pragma once

#include "loader/columns.h"
#include "loader/image/image_dataset.h"
#include "loader/read_options.h"
#include "worker/data/splits.h"

// These functions log how a run has understood its data.
namespace lockstep {

// Logs a line for each split, and one for what else lies in `folder`.
void log_splits(const Datasets& datasets, bool held_out, const DataSummary& summary, const fs::path& folder);

// Logs "3 classes: ant (8), bee (8), fly (7)". Both lists are indexed by class, and `names` may be shorter.
void log_classes(const std::vector<std::int64_t>& counts, const std::vector<std::string>& names,
                 std::string_view noun = "classes");
// Returns the number of samples in each class.
std::vector<std::int64_t> count_classes(const Targets& targets);
// Describes a sample's target for people, by its classes or by its first values.
std::string describe_target(std::span<const double> target, std::int64_t classes,
                            const std::vector<std::string>& names);

std::string describe_augmentation(const Augmentation& augmentation);

}  // namespace lockstep
