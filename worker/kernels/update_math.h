#pragma once

#include <cmath>
#include <cstdint>

#include "worker/kernels/portable.h"
#include "worker/kernels/update.h"

// The CPU and GPU passes share this arithmetic. It uses only operations that IEEE 754 rounds one way, and is
// compiled without fused multiply-add, so every processor gives the same bits.
namespace lockstep {

// A block's squares are summed in this many interleaved lanes, and the lanes in a tree.
constexpr int kLanes = 32;
constexpr std::int64_t kLossScaleGrowthInterval = 2000;

LOCKSTEP_PORTABLE double integer_power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) {
    if ((exponent & 1) != 0) result *= base;
  }
  return result;
}

template <typename T>
LOCKSTEP_PORTABLE void find_fault(const CheckStepArgs& args, int member, StepStatus& status) {
  const auto of_rank = [&](const void* values, int rank) {
    return static_cast<const T*>(values)[(rank * args.members) + member];
  };
  int largest_loss = 0;
  int bad_loss = -1;
  int bad_gradient = -1;
  for (int rank = args.ranks - 1; rank >= 0; --rank) {
    const T loss = of_rank(args.rank_losses, rank);
    status.loss += loss;
    if (loss > of_rank(args.rank_losses, largest_loss)) largest_loss = rank;
    if (!std::isfinite(loss)) bad_loss = rank;
    if (!std::isfinite(of_rank(args.rank_squares, rank))) bad_gradient = rank;
  }
  if (bad_loss >= 0) {
    status.fault = StepStatus::Fault::kLossNotFinite;
    status.blamed_rank = bad_loss;
  } else if (status.loss > args.hyper[member].loss_upper_bound) {
    status.fault = StepStatus::Fault::kLossTooLarge;
    status.blamed_rank = largest_loss;
  } else if (bad_gradient >= 0) {
    // Once the loss scale is down to 1, it is no longer the cause of an overflow.
    const bool scaled =
        args.loss_scale[member].mode != LossScale::Mode::kOff && args.loss_scale[member].scale > 1;
    status.fault = scaled ? StepStatus::Fault::kOverflow : StepStatus::Fault::kGradientNotFinite;
    status.blamed_rank = bad_gradient;
  }
}

LOCKSTEP_PORTABLE void adapt(LossScale& scale, StepStatus::Fault fault) {
  if (scale.mode != LossScale::Mode::kDynamic) return;
  if (fault == StepStatus::Fault::kOverflow) {
    scale.scale /= 2;
    scale.good_steps = 0;
  } else if (fault == StepStatus::Fault::kNone && ++scale.good_steps == kLossScaleGrowthInterval) {
    if (scale.scale < 0x1p64) scale.scale *= 2;
    scale.good_steps = 0;
  }
}

// Returns one lane's part of a member's squared gradient norm, or 0 if the member does not clip.
LOCKSTEP_PORTABLE double lane_squares(const CheckStepArgs& args, int member, int lane) {
  double squares = 0;
  if (args.hyper[member].clip_norm <= 0) return squares;
  const std::int64_t members = args.members;
  for (std::int64_t i = member + (lane * members); i < args.block_count; i += kLanes * members)
    squares += args.block_squares[i];
  return squares;
}

// `squares` is the sum of lane_squares() over the lanes.
template <typename T>
LOCKSTEP_PORTABLE void check_step(const CheckStepArgs& args, int member, double squares) {
  Hyper& hyper = args.hyper[member];
  LossScale& loss_scale = args.loss_scale[member];
  StepStatus status{};
  // The host may set the flag at any time, so it is read anew.
  status.aborted = args.aborted != nullptr && *static_cast<const volatile bool*>(args.aborted);
  if (status.aborted) {
    args.status[member] = status;
    return;
  }
  if (!hyper.frozen) find_fault<T>(args, member, status);
  hyper.frozen = hyper.frozen || status.fault > StepStatus::Fault::kOverflow;
  status.unlabelled = args.labelled != nullptr && !args.labelled[member];
  status.apply = !hyper.frozen && !status.unlabelled && status.fault == StepStatus::Fault::kNone;
  status.stop = static_cast<const T*>(args.control)[kStopWord] > 0;
  status.save = static_cast<const T*>(args.control)[kSaveWord] > 0;
  status.gradient_factor = 1 / loss_scale.scale;
  if (hyper.clip_norm > 0) {
    const double limit = hyper.clip_norm / ((std::sqrt(squares) / loss_scale.scale) + 1e-6);
    if (limit < 1) status.gradient_factor *= limit;
  }
  if (!hyper.frozen && !status.unlabelled) adapt(loss_scale, status.fault);
  args.status[member] = status;
}

// A tensor that no rank used gets no decay, momentum or step, as in PyTorch.
template <typename T, typename Args>
LOCKSTEP_PORTABLE bool is_updated(const Args& args, std::int64_t tensor) {
  return args.status[tensor % args.members].apply && static_cast<const T*>(args.used)[tensor] > 0;
}

// Coefficients holds one tensor's constants for one step, rounded to the weights' type once.
template <typename T>
struct Coefficients {
  T gradient_factor, coupled_decay, shrink, lr, eps;
  T first_keep, first_take, first_correction, second_keep, second_take, second_correction;
};

template <typename T>
LOCKSTEP_PORTABLE Coefficients<T> coefficients(const UpdateArgs& args, std::int32_t tensor) {
  const int member = tensor % args.members;
  const Hyper& hyper = args.hyper[member];
  const double decay = args.decays[tensor] ? hyper.weight_decay : 0;
  const double lr = hyper.lr * hyper.lr_scale;
  const bool adam = args.rule == Rule::kAdam || args.rule == Rule::kAmsgrad;
  const bool has_betas = adam || args.rule == Rule::kLamb || args.rule == Rule::kLion;
  const double first = has_betas ? hyper.beta1 : hyper.momentum;
  const double second = has_betas ? hyper.beta2 : hyper.rho;
  const double first_bias = has_betas ? 1 - integer_power(first, args.steps[tensor]) : 1;
  const double second_bias = has_betas ? 1 - integer_power(second, args.steps[tensor]) : 1;
  return {
      .gradient_factor = static_cast<T>(args.status[member].gradient_factor),
      .coupled_decay = static_cast<T>(hyper.decoupled_decay ? 0 : decay),
      .shrink = static_cast<T>(hyper.decoupled_decay ? 1 - (lr * decay) : 1),
      .lr = static_cast<T>(adam                         ? lr / first_bias
                           : args.rule == Rule::kFollow ? lr * args.step_scales[tensor]
                                                        : lr),
      .eps = static_cast<T>(hyper.eps),
      .first_keep = static_cast<T>(first),
      .first_take = static_cast<T>(1 - first),
      .first_correction = static_cast<T>(1 / first_bias),
      .second_keep = static_cast<T>(second),
      .second_take = static_cast<T>(1 - second),
      .second_correction = static_cast<T>(1 / std::sqrt(second_bias)),
  };
}

// Updates the elements begin, begin + stride, ... below end.
template <Rule kRule, typename T>
LOCKSTEP_PORTABLE void update_elements(const Coefficients<T> c, T* __restrict__ weights,
                                       const T* __restrict__ gradients, T* __restrict__ first,
                                       T* __restrict__ second, T* __restrict__ third, std::int64_t begin,
                                       std::int64_t end, std::int64_t stride) {
  for (std::int64_t i = begin; i < end; i += stride) {
    const T gradient = (gradients[i] * c.gradient_factor) + (c.coupled_decay * weights[i]);
    T direction = gradient;
    if constexpr (kRule == Rule::kMomentum || kRule == Rule::kNesterov) {
      first[i] = (c.first_keep * first[i]) + gradient;
      direction = kRule == Rule::kNesterov ? gradient + (c.first_keep * first[i]) : first[i];
    } else if constexpr (kRule == Rule::kAdam || kRule == Rule::kAmsgrad) {
      first[i] = (c.first_keep * first[i]) + (c.first_take * gradient);
      T square = second[i] = (c.second_keep * second[i]) + (c.second_take * gradient * gradient);
      if constexpr (kRule == Rule::kAmsgrad) square = third[i] = third[i] > square ? third[i] : square;
      direction = first[i] / ((std::sqrt(square) * c.second_correction) + c.eps);
    } else if constexpr (kRule == Rule::kAdadelta) {
      first[i] = (c.second_keep * first[i]) + (c.second_take * gradient * gradient);
      direction = std::sqrt(second[i] + c.eps) / std::sqrt(first[i] + c.eps) * gradient;
      second[i] = (c.second_keep * second[i]) + (c.second_take * direction * direction);
    } else if constexpr (kRule == Rule::kRmsprop || kRule == Rule::kRmspropMomentum) {
      first[i] = (c.second_keep * first[i]) + (c.second_take * gradient * gradient);
      direction = gradient / (std::sqrt(first[i]) + c.eps);
      if constexpr (kRule == Rule::kRmspropMomentum)
        direction = second[i] = (c.first_keep * second[i]) + direction;
    } else if constexpr (kRule == Rule::kLion) {
      const T blend = (c.first_keep * first[i]) + (c.first_take * gradient);
      direction = static_cast<T>(static_cast<int>(blend > 0) - static_cast<int>(blend < 0));
      first[i] = (c.second_keep * first[i]) + (c.second_take * gradient);
    } else if constexpr (kRule == Rule::kFollow) {
      direction = gradients[i];
    }
    weights[i] = (c.shrink * weights[i]) - (c.lr * direction);
  }
}

// Works like update_elements(), for the rules that turn `values` from gradients into directions.
template <Rule kRule, typename T>
LOCKSTEP_PORTABLE void find_directions(const Coefficients<T> c, const T* __restrict__ weights,
                                       T* __restrict__ values, T* __restrict__ first, T* __restrict__ second,
                                       std::int64_t begin, std::int64_t end, std::int64_t stride) {
  for (std::int64_t i = begin; i < end; i += stride) {
    const T gradient = values[i] * c.gradient_factor;
    first[i] = (c.first_keep * first[i]) + (c.first_take * gradient);
    if constexpr (kRule == Rule::kLamb) {
      second[i] = (c.second_keep * second[i]) + (c.second_take * gradient * gradient);
      const T adam = first[i] * c.first_correction / ((std::sqrt(second[i]) * c.second_correction) + c.eps);
      values[i] = adam + (c.coupled_decay * weights[i]);
    } else {
      values[i] =
          kRule == Rule::kMuonNesterov ? (c.first_keep * first[i]) + (c.first_take * gradient) : first[i];
    }
  }
}

// kLeavesDirections is a variable because device code can't call a constexpr host function.
template <Rule kRule>
constexpr bool kLeavesDirections = leaves_directions(kRule);  // NOLINT(modernize-avoid-c-style-cast)

template <Rule kRule, typename T>
LOCKSTEP_PORTABLE void update_by_rule(const UpdateArgs& args, Block block, int lane, int lanes) {
  const auto state = [&](void* flat) {
    return flat != nullptr ? static_cast<T*>(flat) + block.state_offset : nullptr;
  };
  const Coefficients<T> c = coefficients<T>(args, block.tensor);
  T* const weights = static_cast<T*>(args.weights) + block.offset;
  if constexpr (kLeavesDirections<kRule>) {
    find_directions<kRule>(c, weights, static_cast<T*>(args.directions) + block.offset, state(args.first),
                           state(args.second), lane, block.length, lanes);
  } else {
    update_elements<kRule>(c, weights, static_cast<const T*>(args.gradients) + block.offset,
                           state(args.first), state(args.second), state(args.third), lane, block.length,
                           lanes);
  }
}

// Updates the part of one block that falls to thread `lane` of `lanes`.
template <typename T>
LOCKSTEP_PORTABLE void update_block(const UpdateArgs& args, Block block, int lane, int lanes) {
  if (block.length == 0 || !is_updated<T>(args, block.tensor)) return;
  switch (args.rule) {
    case Rule::kSgd: return update_by_rule<Rule::kSgd, T>(args, block, lane, lanes);
    case Rule::kMomentum: return update_by_rule<Rule::kMomentum, T>(args, block, lane, lanes);
    case Rule::kNesterov: return update_by_rule<Rule::kNesterov, T>(args, block, lane, lanes);
    case Rule::kAdam: return update_by_rule<Rule::kAdam, T>(args, block, lane, lanes);
    case Rule::kAmsgrad: return update_by_rule<Rule::kAmsgrad, T>(args, block, lane, lanes);
    case Rule::kAdadelta: return update_by_rule<Rule::kAdadelta, T>(args, block, lane, lanes);
    case Rule::kRmsprop: return update_by_rule<Rule::kRmsprop, T>(args, block, lane, lanes);
    case Rule::kRmspropMomentum: return update_by_rule<Rule::kRmspropMomentum, T>(args, block, lane, lanes);
    case Rule::kLion: return update_by_rule<Rule::kLion, T>(args, block, lane, lanes);
    case Rule::kLamb: return update_by_rule<Rule::kLamb, T>(args, block, lane, lanes);
    case Rule::kMuon: return update_by_rule<Rule::kMuon, T>(args, block, lane, lanes);
    case Rule::kMuonNesterov: return update_by_rule<Rule::kMuonNesterov, T>(args, block, lane, lanes);
    case Rule::kFollow: return update_by_rule<Rule::kFollow, T>(args, block, lane, lanes);
  }
}

}  // namespace lockstep
