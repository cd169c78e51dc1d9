// Tensors cross by DLPack, so that the extension needs no libtorch and serves every version of it.
#pragma once

#include <halfstep/tensor.h>
#include <nanobind/nanobind.h>

namespace halfstep::python {

namespace nb = nanobind;

class TensorReader {
 public:
  /// Uses the C exchange API where this torch has it, which is four times as fast as a capsule.
  TensorReader();

  /// Valid until the next call. Throws ArgumentError, with only the cause, for a tensor that
  /// is not plain strided memory of a known dtype.
  const TensorView& view(nb::handle tensor);

 private:
  void* read_directly_ = nullptr;
  nb::object to_dlpack_;
  TensorView view_;
};

/// A torch tensor on the same memory, which it keeps alive.
nb::object to_torch(const Tensor& tensor);

}  // namespace halfstep::python
