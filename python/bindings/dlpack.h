// Tensors cross by DLPack, so that the extension needs no libtorch and serves every version of it.
#pragma once

#include <halfstep/tensor.h>

#include "bindings.h"
#include "core/text.h"

namespace halfstep::python {

/// Any object, which the stub calls a tensor.
class TorchTensor : public nb::object {
 public:
  static bool is_any(PyObject* /*object*/) { return true; }
  NB_OBJECT_DEFAULT(TorchTensor, object, "torch.Tensor", is_any)
};

/// A cheap summary that shows whether a tensor has changed.
struct TensorSignature {
  void* data = nullptr;
  std::uint64_t layout = 0;  ///< A hash of dtype, device, shape and strides. Never 0 for a tensor.

  bool operator==(const TensorSignature&) const = default;
};

inline std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
  return hash ^ (hash >> 32);
}

inline std::uint64_t mixed(std::uint64_t hash, const TensorSignature& signature) {
  return mixed(mixed(hash, reinterpret_cast<std::uintptr_t>(signature.data)), signature.layout);
}

class TensorReader {
 public:
  /// Uses the C exchange API where this torch has it, which is four times as fast as a capsule.
  TensorReader();

  /// The view lasts until the next call. Throws ArgumentError, with only the cause, unless `tensor`
  /// is plain strided memory of a known dtype. Complex numbers are a last dimension of two.
  const TensorView& view(nb::handle tensor);
  /// Like `view`, but the error is a sentence that starts with the `subject`.
  template <class... Subject>
  const TensorView& view_of(nb::handle tensor, const Subject&... subject) {
    try {
      return view(tensor);
    } catch (const ArgumentError& cause) {
      throw ArgumentError(cat(subject..., " ", cause.what(), "."));
    }
  }
  /// Much cheaper than a view. Empty for a tensor that cannot be read.
  TensorSignature signature(nb::handle tensor);
  /// Whether the last tensor viewed was complex.
  [[nodiscard]] bool was_complex() const { return complex_; }

 private:
  template <class Use>
  auto read(nb::handle tensor, const Use& use);

  void* read_directly_ = nullptr;
  nb::object to_dlpack_;
  TensorView view_;
  bool complex_ = false;
};

/// A torch tensor on the same memory, which keeps that memory alive.
TorchTensor to_torch(const Tensor& tensor);

/// torch's OutOfMemoryError as the core knows it, so that a step can tell the other ranks.
struct OutOfGpuMemory : std::bad_alloc {
  explicit OutOfGpuMemory(nb::python_error error) : raised(std::move(error)) {}
  nb::python_error raised;
};

/// Allocates GPU memory through torch, so that it shares torch's cache and shows in its statistics.
std::shared_ptr<void> allocate_from_torch(std::size_t bytes, Device device);

}  // namespace halfstep::python
