#pragma once

#include <span>

// These functions work on one row at a time. T is float or double.
namespace lockstep::softmax {

template <typename T>
T log_sum_exp(std::span<const T> row);

// Computes out = factor x exp(row - shift). `out` may be `row`.
template <typename T>
void scaled_exp(std::span<const T> row, T shift, T factor, std::span<T> out);

}  // namespace lockstep::softmax
