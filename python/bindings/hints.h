// Where torch keeps what it knows of some tensors. A step streams the caches empty, so without
// asking ahead, looking at a tensor is mostly waiting for memory. A wrong hint does no harm.
#pragma once

#include <nanobind/nanobind.h>

#include <array>

namespace halfstep::python {

template <std::size_t kMost>
class Hints {
 public:
  void add(const void* address) {
    if (count_ < kMost && address != nullptr) addresses_[count_++] = address;
  }

  /// `with_autograd` is for a tensor whose `grad` or version will be read.
  void add_tensor(nanobind::handle tensor, bool with_autograd) {
    add(tensor.ptr());
    const auto* words = static_cast<void* const*>(PyLong_AsVoidPtr(tensor.attr("_cdata").ptr()));
    if (words == nullptr) nanobind::raise_python_error();
    // A TensorImpl spans three cache lines, and points to its storage, autograd's part and version.
    for (const int word : {0, 8, 16, 22}) add(words + word);
    add(words[2]);
    if (!with_autograd) return;
    add(words[3]);
    add(words[5]);
  }

  void fetch() const {
    for (std::size_t i = 0; i < count_; ++i) __builtin_prefetch(addresses_[i]);
  }

 private:
  std::size_t count_ = 0;
  std::array<const void*, kMost> addresses_{};
};

}  // namespace halfstep::python
