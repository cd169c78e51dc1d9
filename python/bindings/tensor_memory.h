// Reads a tensor's metadata straight from torch's objects, to tell that it has not changed. Asking
// torch costs several times as much, and cannot be prefetched.
//
// None of this layout is promised, so the constructor checks each field that is read against
// torch's public API. If one differs, or a tensor is at all unusual, the caller gets no answer
// and asks through DLPack. All that is ever written is a tensor's version.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "dlpack.h"

namespace halfstep::python {

inline void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops the calls of a function that does nothing but prefetch.
}

class TensorMemory {
 public:
  /// `internals` is the module halfstep._torch.tensor_internals.
  explicit TensorMemory(nb::handle internals);

  /// Whether this torch passed the checks.
  [[nodiscard]] bool is_known() const { return tensor_type_ != nullptr; }

  /// Empty if torch must be asked. Its hash is another than TensorReader's, and also covers lazy
  /// negation and conjugation.
  [[nodiscard]] TensorSignature signature(nb::handle object) const {
    const Word* impl = impl_of(object.ptr());
    if (impl == nullptr || impl[0] != plain_class_ || impl[kExtras] != 0) return {};
    const Word* storage = follow(impl[kStorage]);
    const Word* shape = impl + shape_at_;
    if (storage == nullptr || storage[kData] == 0 || (storage[kFlags] & guarded_) != 0) return {};
    const Word bytes = element_bytes_[shape[kKind] & 0xFF];
    if (bytes == 0 || shape[kDims] > kInlineDims || shape[kElements] == 0) return {};
    std::uint64_t hash = mixed((shape[kKind] & kKindBits) | shape[kDims] << 56, 0);
    for (Word d = 0; d < shape[kDims]; ++d) {
      hash = mixed(mixed(hash, shape[kSizes + d]), shape[kStrides + d]);
    }
    return {follow<void>(storage[kData] + shape[kOffset] * bytes), mixed(hash, shape[kKeys]) | 1};
  }

  /// Whether `grad` is what autograd stores, with no function mode or patched property in between.
  [[nodiscard]] bool is_grad_plain() const;

  /// The object that `param.grad` gives if `is_grad_plain`. Null if torch must be asked, as when
  /// there is no gradient, or Python has no object for it yet.
  [[nodiscard]] nb::handle gradient(nb::handle param) const {
    const Word* gradient = gradient_of(impl_of(param.ptr()));
    if (gradient == nullptr) return {};
    // Older versions mark in the lowest bit an object that would not keep its tensor alive.
    const Word object = gradient[object_at()];
    if (object % sizeof(Word) != 0 || impl_of(follow<PyObject>(object)) != gradient) return {};
    return follow<PyObject>(object);
  }

  /// Tells autograd that `tensors` are written, like `torch.autograd.graph.increment_version`.
  void increment_versions(const nb::list& tensors) const;

  // A step evicts the caches, and each of torch's objects is found through another. So a loop over
  // tensors calls one of these at each `index`, to fetch one link each of some later tensors.

  void fetch_ahead(std::span<PyObject* const> objects, std::size_t index) const {
    constexpr std::size_t kLead = 6;
    const auto at = [&](std::size_t links) { return ahead(objects, index + links * kLead); };
    fetch_object(at(3));
    fetch_impl(impl_of(at(2)));
    fetch_storage(impl_of(at(1)));
  }

  /// Also fetches each parameter's `grad`.
  void fetch_ahead(std::span<const TorchTensor> params, std::size_t index) const {
    constexpr std::size_t kLead = 3;
    const auto at = [&](std::size_t links) { return ahead(params, index + links * kLead); };
    fetch_object(at(5));
    fetch(reinterpret_cast<Word>(at(5)), -kBeforeObject);
    fetch_impl(impl_of(at(4)));
    if (const Word* impl = impl_of(at(3))) {
      fetch_storage(impl);
      fetch(impl[kAutograd], gradient_at_);
    }
    fetch_impl(gradient_of(impl_of(at(2))));
    if (const Word* gradient = gradient_of(impl_of(at(1)))) {
      fetch_storage(gradient);
      fetch_object(follow<PyObject>(gradient[object_at()]));
    }
  }

 private:
  using Word = std::uintptr_t;

  // Positions in words: in a TensorImpl, from its `shape_at_` on, and in a StorageImpl.
  static constexpr Word kStorage = 2, kAutograd = 3, kExtras = 4, kVersion = 5;
  static constexpr Word kDims = 0, kSizes = 1, kStrides = 6, kOffset = 11, kElements = 12,
                        kKind = 13, kKeys = 14;
  static constexpr Word kCount = 2;  // In a version counter.
  static constexpr Word kData = 2, kFlags = 7;
  static constexpr Word kBeforeObject = 4;  // Python keeps the link to its attributes there.
  static constexpr Word kInlineDims = kStrides - kSizes;
  static constexpr std::uint64_t kKindBits = 0xFF'FFFF'FFFF;  // The dtype and the device.

  template <class T = const Word>
  static T* follow(Word address) {
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
  static void fetch(Word address, Word word) { prefetch(follow(address + word * sizeof(Word))); }
  template <class Object>
  static PyObject* ahead(std::span<Object> objects, std::size_t index) {
    return index < objects.size() ? nb::handle(objects[index]).ptr() : nullptr;
  }

  [[nodiscard]] Word object_at() const { return shape_at_ - 1; }
  /// Null for anything but a Tensor or Parameter. A subclass may answer for itself.
  const Word* impl_of(PyObject* object) const {
    if (object == nullptr) return nullptr;
    if (Py_TYPE(object) != tensor_type_ && Py_TYPE(object) != parameter_type_) return nullptr;
    return follow(reinterpret_cast<const Word*>(object)[impl_at_]);
  }
  const Word* gradient_of(const Word* impl) const {
    if (impl == nullptr || impl[kAutograd] == 0) return nullptr;
    return follow(follow(impl[kAutograd])[gradient_at_]);
  }

  /// Null for a tensor without a version, as from inference mode.
  std::uint32_t* version_of(const Word* impl) const {
    if (impl == nullptr || impl[0] != plain_class_ || impl[kVersion] == 0) return nullptr;
    return follow<std::uint32_t>(impl[kVersion] + kCount * sizeof(Word));
  }

  void fetch_object(PyObject* object) const {
    for (const Word word : {Word{0}, impl_at_}) fetch(reinterpret_cast<Word>(object), word);
  }
  void fetch_impl(const Word* impl) const {
    if (impl == nullptr) return;
    for (const Word word : {Word{0}, Word{8}, Word{16}, shape_at_ + kKeys}) {
      fetch(reinterpret_cast<Word>(impl), word);
    }
  }
  static void fetch_storage(const Word* impl) {
    if (impl == nullptr) return;
    for (const Word word : {kData, kFlags}) fetch(impl[kStorage], word);
  }

  class Probe;

  PyTypeObject* tensor_type_ = nullptr;
  PyTypeObject* parameter_type_ = nullptr;
  nb::object has_torch_function_, sample_;
  // These positions differ between torch's versions.
  Word impl_at_ = 0;
  Word shape_at_ = 0;
  Word gradient_at_ = 0;
  Word plain_class_ = 0;  // The virtual table of TensorImpl itself.
  Word guarded_ = 0;      // The flag of a storage that must act before a write, as to copy itself.
  std::array<std::uint8_t, 256> element_bytes_{};  // By torch's number for a dtype; 0 if unchecked.
};

}  // namespace halfstep::python
