// The Newton-Schulz iteration, on the caller's matrix library.
#pragma once

#include <halfstep/muon.h>

#include <span>

#include "backend/device_ops.h"

namespace halfstep::muon {

/// Matrices of one shape, dtype and group, which are replaced by their results.
struct Batch {
  std::span<const TensorView> matrices;
  std::span<const double> norms;  ///< The Frobenius norm of each.
  const Matrices& settings;
  double eps;
};

class NewtonSchulz {
 public:
  NewtonSchulz(const MatrixLibrary& library, Device device, DeviceOps& ops, int threads)
      : library_(library), device_(device), ops_(ops), threads_(threads) {}

  /// The memory that `run` needs for `count` matrices that are stored as `dtype`.
  [[nodiscard]] std::size_t bytes(i64 count, i64 rows, i64 columns, DType dtype) const;
  /// Each result is scaled for the learning rate. `memory` is aligned to 64 bytes.
  void run(const Batch& batch, void* memory) const;

 private:
  [[nodiscard]] DType work_dtype(DType stored) const;
  [[nodiscard]] bool uses_gram_form(i64 rows, i64 columns, DType work) const;
  void multiply(MatrixProduct product) const;
  /// For a result that is known to be symmetric.
  void multiply_symmetric(const MatrixProduct& product) const;
  void step(const Quintic& quintic, const TensorView& x, const TensorView& out,
            std::span<const TensorView> squares) const;
  void gram_steps(std::span<const Quintic> steps, const TensorView& x, const TensorView& out,
                  std::span<const TensorView> squares) const;

  const MatrixLibrary& library_;
  Device device_;
  DeviceOps& ops_;
  int threads_;
};

}  // namespace halfstep::muon
