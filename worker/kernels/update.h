#pragma once

#include <cstdint>

// These passes turn summed gradients into new weights. Pointers are to device memory unless noted, and no
// pass reports to the host, so a whole step can be launched, or captured in a CUDA graph, without waiting.
namespace lockstep {

// A Block is at most kBlockLength elements of one tensor. Blocks are the unit of parallel work and of
// summation, so results don't depend on the number of threads.
struct Block {
  std::int64_t offset;  // offset into the weights and the gradients
  std::int32_t length;
  std::int32_t tensor;  // tensor index: slot x members + member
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
  // The next three rules only replace each gradient by a direction, for later work on whole tensors.
  kLamb,
  kMuon,
  kMuonNesterov,
  // kFollow moves the weights along the directions that those three rules leave.
  kFollow,
};

constexpr bool leaves_directions(Rule rule) {
  return rule == Rule::kLamb || rule == Rule::kMuon || rule == Rule::kMuonNesterov;
}

// Returns how many state tensors the rule keeps for each parameter.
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

// Hyper holds the hyperparameters of one member of an array, in one parameter group.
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
  bool frozen;  // A member is frozen once it diverges.
  double lr_scale = 1;
};

struct LossScale {
  enum class Mode : std::uint8_t { kOff, kFixed, kDynamic };

  double scale;
  std::int64_t good_steps;
  Mode mode;
};

// Control words carry a rank's requests. They are summed with the gradients, so all ranks see them at once.
enum ControlWord : std::uint8_t { kStopWord, kSaveWord, kControlWords };

// The status is the same on every rank, since it is computed from all-reduced sums.
struct StepStatus {
  enum class Fault : std::uint8_t { kNone, kOverflow, kLossNotFinite, kGradientNotFinite, kLossTooLarge };

  double loss;
  double gradient_factor;  // The factor undoes the loss scale and applies clipping.
  std::int32_t blamed_rank;
  Fault fault;
  bool apply;
  bool stop;
  bool save;
  bool unlabelled;
  bool aborted;  // If set, the sums may be garbage and nothing changed. Only this may differ between ranks.
};

enum class Dtype : std::uint8_t { kFloat32, kFloat64 };

// Each `void*` points to `dtype`. Every array but `control` has the members as its last dimension.
struct CheckStepArgs {
  Dtype dtype;
  int ranks;
  const void* rank_losses;   // each rank's share of the mean loss
  const void* rank_squares;  // each rank's squared gradient norm, before the sum
  const void* control;
  const double* block_squares;  // These squares of the summed gradient are read only when clipping.
  std::int64_t block_count;
  std::int64_t tensor_count;
  const void* used;  // number of ranks that gave each tensor a gradient
  std::int64_t* steps;
  Hyper* hyper;
  LossScale* loss_scale;
  StepStatus* status;
  int members = 1;
  const bool* labelled = nullptr;  // The flag says if the global batch had any label. Null means true.
  const bool* aborted = nullptr;   // The communicator's abort flag, if any, is in host memory.
};

struct UpdateArgs {
  Dtype dtype;
  Rule rule;
  Blocks blocks;
  void* weights;
  const void* gradients;
  void* first;  // `first`, `second` and `third` hold the rule's state.
  void* second;
  void* third;
  const void* used;
  const std::int64_t* steps;  // step count per tensor, including this step
  const bool* decays;
  const Hyper* hyper;
  const StepStatus* status;
  int members = 1;
  void* directions = nullptr;           // This aliases `gradients`, for the rules that write to them.
  const double* step_scales = nullptr;  // scale per tensor, for kFollow
};

// Each kernel runs on `stream`, which is a stream of its device.
struct UpdateKernels {
  void (*sum_squares)(Dtype dtype, const void* values, Blocks blocks, double* block_squares, void* stream);
  void (*check_step)(const CheckStepArgs& args, void* stream);
  void (*update)(const UpdateArgs& args, void* stream);
};

UpdateKernels cpu_update_kernels();
UpdateKernels cuda_update_kernels();

}  // namespace lockstep
