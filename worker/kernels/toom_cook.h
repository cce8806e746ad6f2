#pragma once

#include "worker/kernels/tiles.h"

// Winograd's three matrices come from polynomial interpolation at five points and at infinity.
namespace lockstep::tiles {

// These nodes are nearer to 1 than the textbook's 1 and 2, which rounds several times better. Pairs of
// opposite sign keep the matrices' zeros.
constexpr std::array<double, kSide - 1> kNodes{0, 0.625, -0.625, 1.5, -1.5};

struct Matrix {
  int rows;
  int columns;
  std::array<std::array<double, kSide>, kSide> at{};

  constexpr Matrix transposed() const {
    Matrix result{columns, rows};
    for (int y = 0; y < rows; ++y) {
      for (int x = 0; x < columns; ++x) result.at[x][y] = at[y][x];
    }
    return result;
  }
};

// Returns the matrix that evaluates a polynomial with this many coefficients at each node.
constexpr Matrix vandermonde(int coefficients) {
  Matrix matrix{kSide, coefficients};
  for (int node = 0; node < kSide - 1; ++node) {
    for (int power = 0; power < coefficients; ++power)
      matrix.at[node][power] = power == 0 ? 1 : matrix.at[node][power - 1] * kNodes[node];
  }
  matrix.at[kSide - 1][coefficients - 1] = 1;
  return matrix;
}

// Row i holds the coefficients of the product of (x - node) over all nodes but number i.
constexpr Matrix input_matrix() {
  Matrix matrix{kSide, kSide};
  for (int row = 0; row < kSide; ++row) {
    auto& product = matrix.at[row];
    product[0] = 1;
    for (int node = 0; node < kSide - 1; ++node) {
      if (node == row) continue;
      for (int power = kSide - 1; power >= 0; --power)
        product[power] = (power > 0 ? product[power - 1] : 0) - (kNodes[node] * product[power]);
    }
  }
  return matrix;
}

// The weight matrix includes the denominators of Lagrange's formula.
constexpr Matrix weight_matrix() {
  Matrix matrix = vandermonde(3);
  for (int row = 0; row < kSide - 1; ++row) {
    for (int node = 0; node < kSide - 1; ++node) {
      for (double& entry : matrix.at[row]) entry /= node == row ? 1 : kNodes[row] - kNodes[node];
    }
  }
  return matrix;
}

constexpr Matrix output_matrix() { return vandermonde(kOutputSide).transposed(); }

}  // namespace lockstep::tiles
