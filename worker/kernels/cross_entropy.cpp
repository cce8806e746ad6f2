#include "worker/kernels/cross_entropy.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/kernels/softmax.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <typename T>
std::span<T> row_of(const at::Tensor& matrix, std::int64_t row) {
  return {matrix.data_ptr<T>() + (row * matrix.size(1)), static_cast<std::size_t>(matrix.size(1))};
}

// Calls `work` with a zero of the logits' type, each row, and its label.
void for_each_row(const at::Tensor& logits, const at::Tensor& labels, const auto& work) {
  const auto* label_of = labels.const_data_ptr<std::int64_t>();
  at::parallel_for(0, logits.size(0), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      logits.scalar_type() == at::kDouble ? work(0.0, row, label_of[row]) : work(0.0F, row, label_of[row]);
  });
}

void check_labels(const at::Tensor& logits, const at::Tensor& labels) {
  TORCH_CHECK(labels.numel() == logits.size(0) && !labels.ge(logits.size(1)).any().item<bool>(),
              "the labels do not fit the logits");
}

class CrossEntropy : public torch::autograd::Function<CrossEntropy> {
 public:
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& logits, const at::Tensor& labels) {
    const at::Tensor results = logits.new_zeros({logits.size(0), 2});  // [N, 2]: log-sum-exp and loss
    for_each_row(logits, labels, [&]<typename T>(T /*zero*/, std::int64_t row, std::int64_t label) {
      if (label < 0) return;
      const std::span<T> row_results = row_of<T>(results, row);
      row_results[0] = softmax::log_sum_exp<T>(row_of<T>(logits, row));
      row_results[1] = row_results[0] - row_of<T>(logits, row)[label];
    });
    autograd->save_for_backward({logits, labels, results});
    return results.select(1, 1).sum();
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& gradients) {
    const variable_list saved = autograd->get_saved_variables();
    const at::Tensor gradient = at::empty_like(saved[0]);
    const auto factor = gradients[0].item<double>();
    for_each_row(saved[0], saved[1], [&]<typename T>(T zero, std::int64_t row, std::int64_t label) {
      const std::span<T> out = row_of<T>(gradient, row);
      if (label < 0) return static_cast<void>(std::ranges::fill(out, zero));
      softmax::scaled_exp<T>(row_of<T>(saved[0], row), row_of<T>(saved[2], row)[0], static_cast<T>(factor),
                             out);
      out[label] -= static_cast<T>(factor);
    });
    return {gradient, {}};
  }
};

}  // namespace

bool suits_wide_cross_entropy(const at::Tensor& logits) {
  return logits.is_cpu() && logits.size(-1) >= kLeastVocabulary &&
         (logits.scalar_type() == at::kFloat || logits.scalar_type() == at::kDouble);
}

at::Tensor wide_cross_entropy(const at::Tensor& logits, const at::Tensor& labels) {
  check_labels(logits, labels);
  return CrossEntropy::apply(logits.contiguous(), labels.contiguous());
}

at::Tensor wide_cross_entropy_in_place(const at::Tensor& logits, const at::Tensor& labels) {
  check_labels(logits, labels);
  const at::Tensor losses = logits.new_empty({logits.size(0), 1});
  for_each_row(logits, labels.contiguous(),
               [&]<typename T>(T /*zero*/, std::int64_t row, std::int64_t label) {
                 const std::span<T> row_logits = row_of<T>(logits, row);
                 const T log_sum = softmax::log_sum_exp<T>(row_logits);
                 row_of<T>(losses, row)[0] = log_sum - row_logits[label];
                 softmax::scaled_exp<T>(row_logits, log_sum, 1, row_logits);
                 row_logits[label] -= 1;
               });
  return losses.sum();
}

}  // namespace lockstep
