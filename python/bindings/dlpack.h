// Tensors cross by DLPack, so that the extension needs no libtorch and serves every version of it.
#pragma once

#include <halfstep/tensor.h>
#include <nanobind/nanobind.h>

namespace halfstep::python {

namespace nb = nanobind;

/// Any object, which the stub calls a tensor.
class TorchTensor : public nb::object {
 public:
  static bool is_any(PyObject* /*object*/) { return true; }
  NB_OBJECT_DEFAULT(TorchTensor, object, "torch.Tensor", is_any)
};

/// Enough to tell whether a tensor is still what it was.
struct TensorSignature {
  void* data = nullptr;
  std::uint64_t layout = 0;  ///< A hash of its type, device, shape and strides. 0 is no tensor's.

  bool operator==(const TensorSignature&) const = default;
};

inline std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
  return hash ^ (hash >> 32);
}

class TensorReader {
 public:
  /// Uses the C exchange API where this torch has it, which is four times as fast as a capsule.
  TensorReader();

  /// Valid until the next call. Throws ArgumentError, with only the cause, for a tensor that
  /// is not plain strided memory of a known dtype. Complex numbers are a last dimension of two.
  const TensorView& view(nb::handle tensor);
  /// Much cheaper than a view. Empty for a tensor that cannot be read.
  TensorSignature signature(nb::handle tensor);
  /// Of the last tensor viewed.
  [[nodiscard]] bool was_complex() const { return complex_; }

 private:
  template <class Use>
  auto read(nb::handle tensor, const Use& use);

  void* read_directly_ = nullptr;
  nb::object to_dlpack_;
  TensorView view_;
  bool complex_ = false;
};

/// A torch tensor on the same memory, which it keeps alive.
TorchTensor to_torch(const Tensor& tensor);

/// GPU memory as torch tensors, so that it shares torch's cache and shows in its statistics.
std::shared_ptr<void> allocate_from_torch(std::size_t bytes, Device device);

}  // namespace halfstep::python
