#pragma once

#include "loader/read_options.h"
#include "proto/config.pb.h"
#include "worker/rank/rank.h"
#include "worker/rank/slices.h"
#include "worker/tasks/registry.h"

namespace lockstep {

struct ResumeInfo;
struct GraphLearnerSetup;

// A task is made from its context. The configuration is resolved, and does not change while the task lives.
// The layers below never see it: settings.h cuts it into what each of them needs.
struct Context {
  const Config& config;
  const Registry& registry;
  const Rank rank;
  const Model* imported = nullptr;  // This is null unless --model names a file.
  const ResumeInfo* resume = nullptr;
  // The task's readers fill the summary in. Unless it stays empty, a run refuses the settings that it lacks.
  std::shared_ptr<DataSummary> summary = std::make_shared<DataSummary>();

  int virtual_ranks() const { return static_cast<int>(config.trainer().virtual_ranks()); }
  Slices slices() const { return {rank.host, virtual_ranks()}; }
  const Registry::ModeEntry& mode() const;
  ReadOptions read_options() const;
  at::ScalarType weight_type() const {
    return config.runtime().dtype() == "float64" ? at::kDouble : at::kFloat;
  }

  // A built-in model has no signature, and an empty fingerprint.
  const Signature* signature() const {
    return imported != nullptr && imported->signature ? &*imported->signature : nullptr;
  }
  std::string model_fingerprint() const { return signature() != nullptr ? signature()->fingerprint : ""; }
};

// Returns what a Learner or a GraphLearner is made from, apart from its model.
GraphLearnerSetup learner_setup(const Context& context);

}  // namespace lockstep
