// The C++ optimizer, fed from torch tensors. The loops over tensors are here for their speed.
#pragma once

#include <halfstep/optimizer.h>

#include <atomic>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "dlpack.h"
#include "hints.h"

namespace halfstep::python {

/// A name, hyperparameters, a format, and named parameters.
using GroupSpec = std::tuple<std::string, Hyperparameters, Format,
                             std::vector<std::pair<std::string, nb::object>>>;

class Engine {
 public:
  Engine(const std::vector<GroupSpec>& groups, Options options, bool sums_in_fp32);

  /// Throws StepError while another thread is in a step.
  Optimizer& optimizer();

  void regroup(const std::vector<GroupSpec>& groups,
               const std::vector<std::optional<std::size_t>>& previous);
  [[nodiscard]] const std::vector<nb::object>& params() const { return params_; }
  [[nodiscard]] std::optional<std::size_t> index_of(nb::handle param) const;

  /// Whether `entry`, a value of `optimizer.state`, still views this parameter's state.
  bool owns(std::size_t index, nb::handle entry);
  bool same_params(const nb::list& param_groups);
  /// Those whose tensors only Python can find, such as DTensors.
  [[nodiscard]] std::vector<nb::object> indirect_params() const;
  /// Whether an optimizer's `param_groups` and `state` are still what this engine steps.
  bool matches(const nb::list& param_groups, const nb::dict& state);
  /// As a value of `optimizer.state`. Empty for null.
  [[nodiscard]] nb::dict as_entry(std::size_t index, const ParameterState* state) const;

  /// Points the optimizer at a weight. False if its dtype, shape or device has changed.
  bool bind_weight(std::size_t index);
  /// Does so for all parameters with a gradient, and returns their weights and gradients, which the
  /// caller keeps alive during the step. Empty if a parameter has changed. `given` has for each
  /// parameter its gradient, None, or Ellipsis to look at the parameter; or it is empty.
  std::optional<std::pair<nb::list, nb::list>> bind(const nb::list& given);
  /// `lr` is a tensor or None.
  void set_lr_source(std::size_t group, nb::handle lr);
  /// Returns the parameters that got state.
  std::vector<std::size_t> prepare(const StepOptions& options);
  /// Those that got it during a step, from a gradient that only other ranks had.
  std::vector<std::size_t> take_fresh();
  void distribute(const std::shared_ptr<Communicator>& group,
                  const std::shared_ptr<Communicator>& data,
                  const std::vector<std::optional<std::shared_ptr<Communicator>>>& group_data,
                  std::vector<Placement> placements, const std::optional<Zero>& zero,
                  bool broadcast_weights);
  void step(const StepOptions& options);
  std::optional<Report> report();
  /// Lines to log, and whether each is a warning. They wait here so that a log handler never
  /// runs in the middle of a step.
  std::vector<std::pair<bool, std::string>> take_log() {
    if (stepping_) return {};
    return std::exchange(log_, {});
  }

  /// Other threads may run meanwhile, but not use this optimizer.
  template <class Work>
  auto without_gil(const Work& work) {
    const struct Busy {
      explicit Busy(std::atomic<bool>& given) : flag(given) { flag = true; }
      ~Busy() { flag = false; }
      std::atomic<bool>& flag;
    } busy(stepping_);
    const nb::gil_scoped_release release;
    return work();
  }
  /// The same for work that takes the optimizer.
  template <class Work>
  auto unlocked(const Work& work) {
    Optimizer& core = optimizer();
    return without_gil([&] { return work(core); });
  }

  // ZeRO.

  /// Does nothing with a gradient that it cannot read: the step will refuse that on all ranks.
  void gradient_ready(std::size_t index, nb::object gradient, int threads);
  /// The gradients that stage 2 has sent, and that it no longer keeps alive.
  std::vector<std::size_t> take_sent();
  /// Lets go of one gradient that backward has announced, or of all.
  void forget_announced(std::optional<std::size_t> index);
  void wait(std::optional<std::size_t> index);

  // For Python's cycle collector: a parameter's hook may refer to the optimizer.
  static int traverse(PyObject* self, visitproc visit, void* arg);
  static int clear(PyObject* self);

 private:
  /// A gradient that is averaged, as it was handed in. It is kept alive, since it may leave later.
  struct Announced {
    nb::object given;
    nb::object resolved;
    std::int64_t version = 0;
    const void* data = nullptr;
  };

  /// A parameter as the last step found it.
  struct Seen {
    Glance weight{};
    Glance gradient{};
    Hints<11> hints{};
    Hints<8> gradient_hints{};  // Only of one that stays where it is.
  };
  /// Its entry in `optimizer.state`, when that was last found to be the engine's.
  struct SeenState {
    std::uint64_t digest = 0;
    Hints<34> hints{};
  };

  std::uint64_t digest_of(PyObject* entry);
  bool still_owns(std::size_t index, nb::handle entry);
  void bind_gradient(std::size_t index, nb::object& gradient);
  [[nodiscard]] std::uint64_t state_changes();
  [[nodiscard]] int arrays_of(std::size_t index) const;
  void announce(std::size_t index, nb::object given, nb::object resolved);
  bool is_as_announced(std::size_t index, nb::handle gradient);
  std::vector<Group> read_groups(const std::vector<GroupSpec>& specs);
  struct Kinds {
    std::vector<bool> complex, indirect;
  };
  Kinds kinds_of(const std::vector<GroupSpec>& specs);
  void remember(const std::vector<GroupSpec>& specs, Kinds kinds);
  /// No subclass, which could answer anything when asked for hints.
  [[nodiscard]] bool is_plain(nb::handle tensor) const {
    return tensor.type().is(tensor_type_) || tensor.type().is(parameter_type_);
  }
  const TensorView& view_gradient(nb::object& gradient);
  nb::object weight_of(std::size_t index);
  nb::object gradient_of(std::size_t index);
  bool views(PyObject* entry, const nb::object& key, const Tensor& tensor);

  Options with_log(Options options);

  std::vector<std::pair<bool, std::string>> log_;
  nb::module_ local_ = nb::module_::import_("halfstep._local");
  TensorReader reader_;
  bool sums_in_fp32_;
  std::vector<nb::object> params_;  // It outlives the optimizer, which may still write weights.
  Optimizer optimizer_;
  std::vector<bool> indirect_;
  std::vector<Announced> announced_;
  std::vector<Seen> seen_;
  std::vector<SeenState> seen_states_;
  std::uint64_t states_seen_at_ = 0;
  std::size_t with_state_ = 0;
  std::vector<bool> complex_;
  std::vector<int>
      arrays_known_;  // How many moments each had when Python last heard; -1 without state.
  std::uint64_t arrays_known_at_ = 0;
  struct MomentKeys {
    nb::object values, codes, scales;
  };
  std::vector<MomentKeys> moment_keys_;
  bool averages_ = false;
  std::vector<std::size_t> group_sizes_;
  std::unordered_map<PyObject*, std::size_t> indices_;
  std::atomic<bool> stepping_ = false;
  double handover_seconds_ = 0;
  double last_handover_seconds_ = 0;

  static nb::object intern(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }
  struct {
    nb::object grad = intern("grad");
    nb::object version = intern("_version");
    nb::object is_neg = intern("is_neg");
    nb::object main_grad = intern("main_grad");
    nb::object params = intern("params");
    nb::object step = intern("step");
    nb::object gradient = intern("gradient");
    nb::object master = intern("master");
    nb::object master_remainder = intern("master_remainder");
  } keys_;
  [[nodiscard]] const nb::object& master_key(const Tensor& master) const;
  nb::object tensor_type_ = nb::module_::import_("torch").attr("Tensor");
  nb::object parameter_type_ = nb::module_::import_("torch.nn").attr("Parameter");
};

}  // namespace halfstep::python
