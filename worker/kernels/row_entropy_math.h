#pragma once

#include <cfloat>
#include <cmath>

#include "worker/kernels/portable.h"
#include "worker/kernels/row_entropy.h"

// This file holds the work of each of a row's threads. It is free of CUDA so that a CPU can test it.
namespace lockstep {

// A LogSum represents log(sum(exp(x))) as most + log(sum), which no logit can overflow.
struct LogSum {
  float most;
  float sum;

  LOCKSTEP_PORTABLE static LogSum empty() { return {-FLT_MAX, 0}; }
  LOCKSTEP_PORTABLE LogSum operator+(LogSum other) const {
    const float both = std::fmax(most, other.most);
    return {both, (sum * std::exp(most - both)) + (other.sum * std::exp(other.most - both))};
  }
  LOCKSTEP_PORTABLE float value() const { return most + std::log(sum); }
};

template <typename T>
class LogitsRow {
 public:
  LOCKSTEP_PORTABLE LogitsRow(const RowEntropyArgs& args, std::int64_t row)
      : job_(args), row_(row), packs_(static_cast<Pack*>(args.logits) + (row * args.width / kPack)) {}

  LOCKSTEP_PORTABLE LogSum sum_part(int thread, int threads) const {
    LogSum total = LogSum::empty();
    for (std::int64_t i = thread; is_labelled() && i * kPack < job_.classes; i += threads) {
      const Pack pack = packs_[i];
      LogSum of_pack = LogSum::empty();
      for (int j = 0; j < kPack; ++j) of_pack.most = std::fmax(of_pack.most, logit(pack, i, j));
      for (int j = 0; j < kPack; ++j) of_pack.sum += std::exp(logit(pack, i, j) - of_pack.most);
      total = total + of_pack;
    }
    return total;
  }

  // One thread must call write_loss() before any thread writes the row's gradients.
  LOCKSTEP_PORTABLE void write_loss(float log_sum) const {
    const std::int64_t label = job_.labels[row_];
    job_.losses[row_] = is_labelled() ? NAN : 0;
    if (is_labelled() && label >= 0 && label < job_.classes)
      job_.losses[row_] = log_sum - static_cast<float>(packs_[label / kPack].values[label % kPack]);
  }

  LOCKSTEP_PORTABLE void write_gradients(float log_sum, int thread, int threads) const {
    const std::int64_t label = job_.labels[row_];
    for (std::int64_t i = thread; i * kPack < job_.width; i += threads) {
      Pack pack = packs_[i];
      for (int j = 0; j < kPack; ++j) {
        const float gradient =
            std::exp(logit(pack, i, j) - log_sum) - ((i * kPack) + j == label ? 1.0F : 0.0F);
        pack.values[j] = static_cast<T>(label != job_.ignored_label ? gradient : 0.0F);
      }
      packs_[i] = pack;
    }
  }

 private:
  static constexpr int kPack = 16 / sizeof(T);  // A pack is one GPU load.
  struct alignas(16) Pack {
    T values[kPack];  // NOLINT(modernize-avoid-c-arrays): std::array's members are for the host
  };

  LOCKSTEP_PORTABLE bool is_labelled() const { return job_.labels[row_] != job_.ignored_label; }
  LOCKSTEP_PORTABLE float logit(const Pack& pack, std::int64_t i, int j) const {
    return (i * kPack) + j < job_.classes ? static_cast<float>(pack.values[j]) : -INFINITY;
  }

  RowEntropyArgs job_;
  std::int64_t row_;
  Pack* packs_;
};

}  // namespace lockstep
