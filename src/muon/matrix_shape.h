// A tensor as the matrices that Muon orthogonalises.
#pragma once

#include <halfstep/muon.h>

#include <string>

#include "core/portable.h"

namespace halfstep::muon {

/// A part of a matrix that is orthogonalised by itself.
struct Block {
  i64 first;  ///< Its first element's index in the row-major matrix.
  i64 rows;
  i64 columns;
};

struct MatrixShape {
  std::size_t stack_dims = 0;  ///< The leading dimensions, which number the matrices.
  i64 rows = 0;
  i64 columns = 0;
  std::vector<Block> blocks{};

  [[nodiscard]] i64 elements() const { return rows * columns; }
  /// The multiplications of one matrix's steps.
  [[nodiscard]] double cost(std::size_t steps) const;
};

/// `local_dims` counts the dimensions of this rank's tensor. Any others that `shape` has come
/// first, and are a stack. Throws ArgumentError, naming the tensor.
MatrixShape matrix_shape(const std::string& name, const std::vector<i64>& shape,
                         std::size_t local_dims, const Matrices& matrices);

/// Throws ArgumentError for steps that would not keep a matrix bounded, or blocks of no size.
void validate(const Matrices& matrices);
/// The text that all holders of a tensor must agree on.
std::string describe(const Matrices& matrices);

}  // namespace halfstep::muon
