// Exposes the C++ state as entries of torch's `optimizer.state`, and checks that they stay views.
#pragma once

#include "math/rule_table.h"
#include "tensor_binder.h"

namespace halfstep::python {

class StateTracker {
 public:
  StateTracker(const Host& host, const Optimizer& core, const TensorBinder& tensors)
      : host_(host), core_(core), tensors_(tensors) {}

  /// Sets the rule of each parameter.
  void follow(std::vector<const math::RuleInfo*> rules);
  /// An array of the parameter's state as a tensor, which is complex where the weight is.
  [[nodiscard]] nb::object as_array(std::size_t index, const Tensor& tensor, bool is_flat) const;
  /// The state as an entry of `optimizer.state`. Empty if `state` is null.
  [[nodiscard]] nb::dict as_entry(std::size_t index, const ParameterState* state) const;
  /// Whether `entry` still views this parameter's state.
  bool owns(std::size_t index, nb::handle entry);
  /// Whether `state` views all of the optimizer's state, and has no other for its parameters.
  bool matches(const nb::dict& state, int threads);

  /// Notes which state exists. `take_fresh` then returns the entries made since, by index.
  void note_shown();
  nb::dict take_fresh();

 private:
  /// A parameter's entry in `state`, during `matches`.
  struct Listed {
    std::size_t index;
    PyObject* entry;
    std::size_t begin = 0, end = 0;  ///< The range of its values in `values_`.
    std::uint64_t digest = 0;
    bool is_direct = true;  ///< Whether the digest covers all of its tensors.
  };

  /// Calls `visit(key, tensor)` on each tensor of the state.
  template <class Visit>
  void for_each_tensor(std::size_t index, const ParameterState& state, const Visit& visit) const;
  bool views(nb::handle value, const Tensor& tensor);
  void list_entries(const nb::dict& state);
  bool list_values();
  void digest_values(std::span<Listed> entries) const;
  std::uint64_t ask_for_digest(nb::handle entry);
  [[nodiscard]] bool is_tensor(nb::handle value) const;
  [[nodiscard]] int arrays_of(std::size_t index) const;

  const Host& host_;
  const Optimizer& core_;
  const TensorBinder& tensors_;
  TensorReader reader_;
  std::vector<const math::RuleInfo*> rules_;
  std::vector<Listed> listed_;
  std::vector<PyObject*> values_;         // Borrowed from the entries.
  std::vector<std::uint64_t> seen_;       // Each entry's digest when it last viewed the state.
  std::optional<std::uint64_t> seen_at_;  // This and `shown_at_` are state versions.
  std::optional<std::uint64_t> shown_at_;
  std::size_t with_state_ = 0;
  std::vector<int> shown_;  // Each parameter's moment count as Python last saw it; -1 if stateless.
};

}  // namespace halfstep::python
