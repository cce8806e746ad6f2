#include <ATen/ops/addmm.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <cmath>

#include "proto/members.h"
#include "worker/optim/rules.h"
#include "worker/optim/whole_tensors.h"

namespace lockstep {
namespace {

// Jordan's quintic iteration takes singular values to between 0.5 and 1.5, which trains as well as 1.
constexpr int kNewtonSchulzSteps = 5;
constexpr double kLinearTerm = 3.4445;
constexpr double kCubicTerm = -4.775;
constexpr double kQuinticTerm = 2.0315;
constexpr double kLeastNorm = 1e-7;

void orthogonalise(const at::Tensor& matrix, at::ScalarType type) {
  const at::Tensor wide = matrix.size(0) > matrix.size(1) ? matrix.t() : matrix;
  at::Tensor x = (wide / at::linalg_vector_norm(wide).clamp_min(kLeastNorm)).to(type);
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const at::Tensor gram = x.mm(x.t());
    x = at::addmm(x, at::addmm(gram, gram, gram, kCubicTerm, kQuinticTerm), x, kLinearTerm);
  }
  wide.copy_(x);
}

struct Matrix {
  at::Tensor direction;
  int owner = 0;

  double cost() const {
    const auto rows = static_cast<double>(std::ranges::min(direction.sizes()));
    return rows * ((2 * static_cast<double>(direction.numel())) + (rows * rows));
  }
};

// Assigns the matrices, the costliest first, each to the rank that has least to do so far.
void share_out(std::vector<Matrix>& matrices, int ranks) {
  std::ranges::stable_sort(matrices, std::greater(), &Matrix::cost);
  std::vector<double> loads(ranks);
  for (Matrix& matrix : matrices) {
    matrix.owner = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
    loads[matrix.owner] += matrix.cost();
  }
}

PerTensorUpdate orthogonalisation(const Config& config, const WholeTensors& tensors) {
  const int members = tensors.store.members();
  std::vector<Matrix> matrices;
  for (const std::int64_t index : tensors.slots) {
    // A convolution has a row for each filter. The columns are in memory order, which changes nothing.
    const Slot& slot = tensors.store.slots()[index];
    for (int member = 0; member < members; ++member)
      matrices.push_back({tensors.directions.narrow(0, slot.offset + (member * slot.length), slot.length)
                              .view({slot.shape[0], -1})});
    const auto rows = static_cast<double>(slot.shape[0]);
    const double columns = static_cast<double>(slot.length) / rows;
    tensors.step_scales.narrow(0, index * members, members)
        .fill_(config.trainer().adjust_lr_fn() == "original" ? std::sqrt(std::max(1.0, rows / columns))
                                                             : 0.2 * std::sqrt(std::max(rows, columns)));
  }
  share_out(matrices, tensors.rank.peers.size());
  const at::ScalarType type = config.runtime().mixed_precision_dtype() == "bfloat16"
                                  ? at::kBFloat16
                                  : tensors.directions.scalar_type();

  return [tensors, matrices, type] {
    const Rank& rank = tensors.rank;
    tensors.buckets.gather(tensors.directions);
    for (const auto& [direction, owner] : matrices) {
      if (owner == rank.peers.rank()) orthogonalise(direction, type);
      rank.activity.heartbeat().beat();
    }
    for (const auto& [direction, owner] : matrices)
      rank.peers.broadcast(buffer_of(direction), owner, rank.device.stream());
    rank.peers.wait(rank.device.stream());
  };
}

UpdateRule muon(const TrainerConfig& config, int member) {
  return {config.nesterov() ? Rule::kMuonNesterov : Rule::kMuon,
          {"momentum_buffer"},
          {.momentum = member_value(config.momentum(), member), .decoupled_decay = true}};
}

}  // namespace

OptimizerEntry muon_optimizer() {
  return {{"muon",
           "orthogonalised momentum for hidden matrices and convolutions, and AdamW for the rest",
           "momentum nesterov adjust_lr_fn beta1 beta2 eps amsgrad",
           {},
           "momentum=0.95,nesterov=true"},
          muon,
          orthogonalisation,
          "adamw"};
}

}  // namespace lockstep
