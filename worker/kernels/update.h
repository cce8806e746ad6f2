#pragma once

#include <cstdint>

// The passes that turn summed gradients into new weights. Every pointer is to the device's memory, and no
// pass tells the host anything, so a whole step can be launched, or recorded, without waiting.
namespace lockstep {

// At most kBlockLength elements of one tensor. Blocks are the unit of parallel work and of summation, so
// results don't depend on the number of threads.
struct Block {
  std::int64_t offset;  // in the weights and the gradients
  std::int32_t length;
  std::int32_t tensor;  // its slot x members + its member
  std::int64_t state_offset;
};
constexpr std::int32_t kBlockLength = 4096;

struct Blocks {
  const Block* data;
  std::int64_t count;
};

enum class Rule : std::uint8_t {
  kSgd,
  kMomentum,
  kNesterov,
  kAdam,
  kAmsgrad,
  kAdadelta,
  kRmsprop,
  kRmspropMomentum,
  kLion,
  // These leave the weights alone, and replace each gradient by a direction, for work on whole tensors.
  kLamb,
  kMuon,
  kMuonNesterov,
  // The step along those directions.
  kFollow,
};

constexpr bool leaves_directions(Rule rule) {
  return rule == Rule::kLamb || rule == Rule::kMuon || rule == Rule::kMuonNesterov;
}

// How many tensors of state it keeps for each parameter.
constexpr int state_count(Rule rule) {
  switch (rule) {
    case Rule::kSgd:
    case Rule::kFollow: return 0;
    case Rule::kMomentum:
    case Rule::kNesterov:
    case Rule::kRmsprop:
    case Rule::kLion:
    case Rule::kMuon:
    case Rule::kMuonNesterov: return 1;
    case Rule::kAdam:
    case Rule::kAdadelta:
    case Rule::kRmspropMomentum:
    case Rule::kLamb: return 2;
    case Rule::kAmsgrad: return 3;
  }
  return 0;
}

// Of one member of an array, in one parameter group.
struct Hyper {
  double lr;
  double momentum;
  double beta1;
  double beta2;
  double rho;
  double eps;
  double weight_decay;
  double clip_norm;
  double loss_upper_bound;
  bool decoupled_decay;
  bool frozen;  // set by a divergence
  double lr_scale = 1;
};

struct LossScale {
  enum class Mode : std::uint8_t { kOff, kFixed, kDynamic };

  double scale;
  std::int64_t good_steps;
  Mode mode;
};

// What a rank asks of the job. It is summed with the gradients, so all ranks learn it at the same step.
enum ControlWord : std::uint8_t { kStopWord, kSaveWord, kControlWords };

// The same on every rank, since it is computed from sums that are.
struct StepStatus {
  enum class Fault : std::uint8_t { kNone, kOverflow, kLossNotFinite, kGradientNotFinite, kLossTooLarge };

  double loss;
  double gradient_factor;  // undoes the loss scale, and clips
  std::int32_t blamed_rank;
  Fault fault;
  bool apply;
  bool stop;
  bool save;
  bool unlabelled;
  bool aborted;  // the sums may be garbage, so nothing has changed; this alone may differ between the ranks
};

enum class Dtype : std::uint8_t { kFloat32, kFloat64 };

// Each `void*` points to `dtype`. Every array but `control` has the members as its last dimension.
struct CheckStepArgs {
  Dtype dtype;
  int ranks;
  const void* rank_losses;   // each rank's share of the mean loss
  const void* rank_squares;  // each rank's squared gradient norm, before the sum
  const void* control;
  const double* block_squares;  // of the summed gradient; read only when clipping
  std::int64_t block_count;
  std::int64_t tensor_count;
  const void* used;  // per tensor: how many ranks gave it a gradient
  std::int64_t* steps;
  Hyper* hyper;
  LossScale* loss_scale;
  StepStatus* status;
  int members = 1;
  const bool* labelled = nullptr;  // whether the global batch had any label; null stands for true
  const bool* aborted = nullptr;   // the communicator's abort flag, in the host's memory, if it has one
};

struct UpdateArgs {
  Dtype dtype;
  Rule rule;
  Blocks blocks;
  void* weights;
  const void* gradients;
  void* first;  // the rule's state
  void* second;
  void* third;
  const void* used;
  const std::int64_t* steps;  // per tensor, this one included
  const bool* decays;
  const Hyper* hyper;
  const StepStatus* status;
  int members = 1;
  void* directions = nullptr;           // `gradients` again, for the rules that write to them
  const double* step_scales = nullptr;  // per tensor, for kFollow
};

// `stream` is the device's.
struct UpdateKernels {
  void (*sum_squares)(Dtype dtype, const void* values, Blocks blocks, double* block_squares, void* stream);
  void (*check_step)(const CheckStepArgs& args, void* stream);
  void (*update)(const UpdateArgs& args, void* stream);
};

UpdateKernels cpu_update_kernels();
UpdateKernels cuda_update_kernels();

}  // namespace lockstep
