// What the rule "muon" needs beyond its hyperparameters: its matrices, and a library to multiply
// them.
#pragma once

#include <halfstep/tensor.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace halfstep {

/// One Newton-Schulz step with the coefficients a, b and c is X = aX + (bA + cA^2)X, for A = XX^T.
using Quintic = std::array<double, 3>;

/// The coefficients of Jordan et al., which are torch's.
inline constexpr Quintic kMuonQuintic{3.4445, -4.7750, 2.0315};
/// The first steps of Polar Express (Amsel et al., 2025).
std::vector<Quintic> polar_express(std::size_t steps);

/// The factor of the learning rate for a matrix of r rows and c columns, by torch's names.
enum class MatrixScale : std::uint8_t {
  original,            ///< sqrt(max(1, r / c))
  match_rms_adamw,     ///< 0.2 sqrt(max(r, c))
  spectral_unclamped,  ///< sqrt(r / c)
};

/// How a group's tensors are orthogonalised. Shapes are those of the unsplit tensors.
struct Matrices {
  std::vector<Quintic> steps = std::vector<Quintic>(5, kMuonQuintic);
  MatrixScale scale = MatrixScale::original;
  /// For more than two dimensions. True makes the last two a matrix, as of stacked experts. False
  /// makes the first the rows and all others the columns, as of a convolution. Empty is false for
  /// four or more, and is refused for three.
  std::optional<bool> stacked{};
  /// The sizes of blocks that are orthogonalised apart, such as Q, K and V. They add up to a
  /// matrix's rows, or else to its columns.
  std::vector<std::int64_t> blocks{};

  bool operator==(const Matrices&) const = default;
};

/// out = alpha * left * right + beta * addend, for each matrix of a batch. Each view has the shape
/// [batch, rows, columns], and a stride of 1 in one of the last two. `out` overlaps no input.
struct MatrixProduct {
  TensorView out;
  TensorView left;
  TensorView right;
  std::optional<TensorView> addend{};
  double alpha = 1;
  double beta = 0;
  void* stream = nullptr;  ///< On a GPU, the cudaStream_t on which to queue it.
};

/// The caller's BLAS.
struct MatrixLibrary {
  std::function<void(const MatrixProduct&)> multiply{};
  /// Whether it takes bfloat16, which is then used on a GPU and on a processor that has
  /// instructions for it. Otherwise it gets float32, and for float64 weights always float64.
  bool takes_bfloat16 = false;
};

}  // namespace halfstep
