#pragma once

#include "loader/read_options.h"
#include "proto/config.pb.h"
#include "worker/rank/rank.h"
#include "worker/rank/slices.h"
#include "worker/tasks/registry.h"

namespace lockstep {

struct ResumeInfo;
struct LearnerSetup;

// What a task is made from. The configuration is resolved, and does not change while the task lives. The
// layers below never see it: settings.h cuts it into what each of them needs.
struct Context {
  const Config& config;
  const Registry& registry;
  // As in Rank.
  Activity& activity;
  Device& device;
  Communicator& host;
  Communicator& peers;
  int cores;
  const Model* imported = nullptr;  // when --model names a file
  const ResumeInfo* resume = nullptr;
  // The task's readers add to them. Unless a task leaves them empty, Run refuses the settings that they lack.
  std::shared_ptr<DataSummary> summary = std::make_shared<DataSummary>();

  Rank rank() const { return {activity, device, host, peers, cores}; }
  void synchronize() const { rank().synchronize(); }
  int virtual_ranks() const { return static_cast<int>(config.trainer().virtual_ranks()); }
  Slices slices() const { return {host, virtual_ranks()}; }
  const Registry::ModeEntry& mode() const;
  ReadOptions read_options() const;
  at::ScalarType weight_type() const {
    return config.runtime().dtype() == "float64" ? at::kDouble : at::kFloat;
  }

  // Null and empty for a built-in model.
  const Signature* signature() const {
    return imported != nullptr && imported->signature ? &*imported->signature : nullptr;
  }
  std::string model_fingerprint() const { return signature() != nullptr ? signature()->fingerprint : ""; }

  // For Learner(model, context).
  operator LearnerSetup() const;
};

}  // namespace lockstep
