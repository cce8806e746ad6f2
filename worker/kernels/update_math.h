#pragma once

#include <cmath>
#include <cstdint>

#include "worker/kernels/portable.h"
#include "worker/kernels/update.h"

// The arithmetic that the CPU's and the GPU's passes share. It uses only operations that IEEE 754 rounds
// one way, and is compiled without fused multiply-add, so every processor gives the same bits.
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
LOCKSTEP_PORTABLE void find_fault(const DecideJob& job, int member, Verdict& verdict) {
  const auto of_rank = [&](const void* values, int rank) {
    return static_cast<const T*>(values)[(rank * job.members) + member];
  };
  int largest_loss = 0;
  int bad_loss = -1;
  int bad_gradient = -1;
  for (int rank = job.ranks - 1; rank >= 0; --rank) {
    const T loss = of_rank(job.rank_losses, rank);
    verdict.loss += loss;
    if (loss > of_rank(job.rank_losses, largest_loss)) largest_loss = rank;
    if (!std::isfinite(loss)) bad_loss = rank;
    if (!std::isfinite(of_rank(job.rank_squares, rank))) bad_gradient = rank;
  }
  if (bad_loss >= 0) {
    verdict.fault = Verdict::Fault::kLossNotFinite;
    verdict.blamed_rank = bad_loss;
  } else if (verdict.loss > job.hyper[member].loss_upper_bound) {
    verdict.fault = Verdict::Fault::kLossTooLarge;
    verdict.blamed_rank = largest_loss;
  } else if (bad_gradient >= 0) {
    // Once the scale is down to 1 it is no longer what overflows.
    const bool scaled =
        job.loss_scale[member].mode != LossScale::Mode::kOff && job.loss_scale[member].scale > 1;
    verdict.fault = scaled ? Verdict::Fault::kOverflow : Verdict::Fault::kGradientNotFinite;
    verdict.blamed_rank = bad_gradient;
  }
}

LOCKSTEP_PORTABLE void adapt(LossScale& scale, Verdict::Fault fault) {
  if (scale.mode != LossScale::Mode::kDynamic) return;
  if (fault == Verdict::Fault::kOverflow) {
    scale.scale /= 2;
    scale.good_steps = 0;
  } else if (fault == Verdict::Fault::kNone && ++scale.good_steps == kLossScaleGrowthInterval) {
    if (scale.scale < 0x1p64) scale.scale *= 2;
    scale.good_steps = 0;
  }
}

// One lane's part of a member's squared gradient norm, or 0 if that is not clipped.
LOCKSTEP_PORTABLE double lane_squares(const DecideJob& job, int member, int lane) {
  double squares = 0;
  if (job.hyper[member].clip_norm <= 0) return squares;
  const std::int64_t members = job.members;
  for (std::int64_t i = member + (lane * members); i < job.block_count; i += kLanes * members)
    squares += job.block_squares[i];
  return squares;
}

// `squares` is the sum of those.
template <typename T>
LOCKSTEP_PORTABLE void decide(const DecideJob& job, int member, double squares) {
  Hyper& hyper = job.hyper[member];
  LossScale& loss_scale = job.loss_scale[member];
  Verdict verdict{};
  // The host may set the flag at any time, so it is read anew.
  verdict.aborted = job.aborted != nullptr && *static_cast<const volatile bool*>(job.aborted);
  if (verdict.aborted) {
    job.verdict[member] = verdict;
    return;
  }
  if (!hyper.frozen) find_fault<T>(job, member, verdict);
  hyper.frozen = hyper.frozen || verdict.fault > Verdict::Fault::kOverflow;
  verdict.unlabelled = job.labelled != nullptr && !job.labelled[member];
  verdict.apply = !hyper.frozen && !verdict.unlabelled && verdict.fault == Verdict::Fault::kNone;
  verdict.stop = static_cast<const T*>(job.control)[kStopWord] > 0;
  verdict.save = static_cast<const T*>(job.control)[kSaveWord] > 0;
  verdict.gradient_factor = 1 / loss_scale.scale;
  if (hyper.clip_norm > 0) {
    const double limit = hyper.clip_norm / ((std::sqrt(squares) / loss_scale.scale) + 1e-6);
    if (limit < 1) verdict.gradient_factor *= limit;
  }
  if (!hyper.frozen && !verdict.unlabelled) adapt(loss_scale, verdict.fault);
  job.verdict[member] = verdict;
}

// A tensor that no rank used gets no decay, momentum or step, as in PyTorch.
template <typename T, typename Job>
LOCKSTEP_PORTABLE bool is_updated(const Job& job, std::int64_t tensor) {
  return job.verdict[tensor % job.members].apply && static_cast<const T*>(job.used)[tensor] > 0;
}

// One tensor's constants for one step, rounded to the weights' type once.
template <typename T>
struct Coefficients {
  T gradient_factor, coupled_decay, shrink, lr, eps;
  T first_keep, first_take, first_correction, second_keep, second_take, second_correction;
};

template <typename T>
LOCKSTEP_PORTABLE Coefficients<T> coefficients(const UpdateJob& job, std::int32_t tensor) {
  const int member = tensor % job.members;
  const Hyper& hyper = job.hyper[member];
  const double decay = job.decays[tensor] ? hyper.weight_decay : 0;
  const double lr = hyper.lr * hyper.lr_scale;
  const bool adam = job.rule == Rule::kAdam || job.rule == Rule::kAmsgrad;
  const bool has_betas = adam || job.rule == Rule::kLamb || job.rule == Rule::kLion;
  const double first = has_betas ? hyper.beta1 : hyper.momentum;
  const double second = has_betas ? hyper.beta2 : hyper.rho;
  const double first_bias = has_betas ? 1 - integer_power(first, job.steps[tensor]) : 1;
  const double second_bias = has_betas ? 1 - integer_power(second, job.steps[tensor]) : 1;
  return {
      .gradient_factor = static_cast<T>(job.verdict[member].gradient_factor),
      .coupled_decay = static_cast<T>(hyper.decoupled_decay ? 0 : decay),
      .shrink = static_cast<T>(hyper.decoupled_decay ? 1 - (lr * decay) : 1),
      .lr = static_cast<T>(adam                        ? lr / first_bias
                           : job.rule == Rule::kFollow ? lr * job.step_scales[tensor]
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

// Likewise, for the rules that turn `values` from gradients into directions.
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

// A variable, since device code can't call a constexpr function of the host's.
template <Rule kRule>
constexpr bool kLeavesDirections = leaves_directions(kRule);  // NOLINT(modernize-avoid-c-style-cast)

template <Rule kRule, typename T>
LOCKSTEP_PORTABLE void update_by_rule(const UpdateJob& job, Block block, int lane, int lanes) {
  const auto state = [&](void* flat) {
    return flat != nullptr ? static_cast<T*>(flat) + block.state_offset : nullptr;
  };
  const Coefficients<T> c = coefficients<T>(job, block.tensor);
  T* const weights = static_cast<T*>(job.weights) + block.offset;
  if constexpr (kLeavesDirections<kRule>) {
    find_directions<kRule>(c, weights, static_cast<T*>(job.directions) + block.offset, state(job.first),
                           state(job.second), lane, block.length, lanes);
  } else {
    update_elements<kRule>(c, weights, static_cast<const T*>(job.gradients) + block.offset, state(job.first),
                           state(job.second), state(job.third), lane, block.length, lanes);
  }
}

// The part of one block that falls to thread `lane` of `lanes`.
template <typename T>
LOCKSTEP_PORTABLE void update_block(const UpdateJob& job, Block block, int lane, int lanes) {
  if (block.length == 0 || !is_updated<T>(job, block.tensor)) return;
  switch (job.rule) {
    case Rule::kSgd: return update_by_rule<Rule::kSgd, T>(job, block, lane, lanes);
    case Rule::kMomentum: return update_by_rule<Rule::kMomentum, T>(job, block, lane, lanes);
    case Rule::kNesterov: return update_by_rule<Rule::kNesterov, T>(job, block, lane, lanes);
    case Rule::kAdam: return update_by_rule<Rule::kAdam, T>(job, block, lane, lanes);
    case Rule::kAmsgrad: return update_by_rule<Rule::kAmsgrad, T>(job, block, lane, lanes);
    case Rule::kAdadelta: return update_by_rule<Rule::kAdadelta, T>(job, block, lane, lanes);
    case Rule::kRmsprop: return update_by_rule<Rule::kRmsprop, T>(job, block, lane, lanes);
    case Rule::kRmspropMomentum: return update_by_rule<Rule::kRmspropMomentum, T>(job, block, lane, lanes);
    case Rule::kLion: return update_by_rule<Rule::kLion, T>(job, block, lane, lanes);
    case Rule::kLamb: return update_by_rule<Rule::kLamb, T>(job, block, lane, lanes);
    case Rule::kMuon: return update_by_rule<Rule::kMuon, T>(job, block, lane, lanes);
    case Rule::kMuonNesterov: return update_by_rule<Rule::kMuonNesterov, T>(job, block, lane, lanes);
    case Rule::kFollow: return update_by_rule<Rule::kFollow, T>(job, block, lane, lanes);
  }
}

}  // namespace lockstep
