// Points the C++ optimizer at torch's weights and gradients. A tensor that looks as it did in the
// last step takes a fast path.
#pragma once

#include <halfstep/optimizer.h>

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "dlpack.h"
#include "host.h"

namespace halfstep::python {

class TensorBinder {
 public:
  struct Bound {
    nb::list weights;    ///< The weights that a step may write.
    nb::list gradients;  ///< The caller keeps them alive during the step.
  };

  /// Calls Python, and so may throw.
  TensorBinder(const Host& host, std::vector<TorchTensor> params);

  [[nodiscard]] const std::vector<TorchTensor>& params() const { return params_; }
  [[nodiscard]] std::vector<TorchTensor> release() { return std::exchange(params_, {}); }
  [[nodiscard]] std::optional<std::size_t> index_of(nb::handle param) const;
  [[nodiscard]] bool is_complex(std::size_t index) const { return seen_[index].is_complex; }

  /// False if the weight's dtype, shape or device has changed.
  bool bind_weight(Optimizer& core, std::size_t index);
  /// Binds all parameters with a gradient, or all if `averages`. Empty if one has changed. `given`
  /// has for each parameter its gradient, None, or Ellipsis to look at the parameter; or is empty.
  std::optional<Bound> bind(Optimizer& core, const nb::list& given, bool averages);

  /// Replaces `gradient` by a copy if its memory does not hold its values.
  const TensorView& view_gradient(nb::object& gradient);

  // An averaged gradient may be sent later, so it is kept alive from when backward announces it.

  /// Throws ArgumentError, with only the cause, if the gradient cannot be read.
  TensorView announce(std::size_t index, const nb::object& gradient);
  /// The tensor whose memory `announce` has viewed.
  [[nodiscard]] nb::handle announced(std::size_t index) const {
    return announced_.at(index).resolved;
  }
  /// Returns whether the gradient had been announced.
  bool forget(std::size_t index);

 private:
  struct Announced {
    nb::object given;
    nb::object resolved;
    std::int64_t version = 0;
    const void* data = nullptr;
  };

  /// A parameter as the last step found it.
  struct Seen {
    bool is_complex = false;
    bool is_indirect = false;  // Only Python can find the local tensors, as for a DTensor.
    TensorSignature weight{};
    TensorSignature gradient{};
  };

  TensorSignature signature_of(nb::handle tensor);
  nb::object weight_of(std::size_t index);
  nb::object gradient_of(std::size_t index, bool is_grad_plain);
  void bind_gradient(Optimizer& core, std::size_t index, nb::object& gradient, bool averages);
  Announced as_announced(const nb::object& given, nb::object resolved);
  bool is_as_announced(std::size_t index, const nb::object& gradient);

  const Host* host_;
  TensorReader reader_;
  std::vector<TorchTensor> params_;
  std::unordered_map<PyObject*, std::size_t> indices_;
  std::vector<Seen> seen_;
  std::vector<Announced> announced_;
  nb::object grad_ = intern("grad"), main_grad_ = intern("main_grad"), is_neg_ = intern("is_neg");
};

}  // namespace halfstep::python
