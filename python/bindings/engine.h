// The C++ optimizer, fed from a torch optimizer's groups and state.
#pragma once

#include <functional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "state_tracker.h"

namespace halfstep::python {

/// A parameter's name, its tensor, and the expected dtype of its gradients.
using ParamSpec = std::tuple<std::string, TorchTensor, int>;
/// A group's name, rule, settings, format and parameters, the keys of its dict whose change needs a
/// regrouping, and Muon's matrices.
using GroupSpec = std::tuple<std::string, std::string, Hyperparameters, Format,
                             std::vector<ParamSpec>, nb::dict, std::optional<Matrices>>;
using Ranks = std::shared_ptr<Communicator>;
/// The gradients for TensorBinder::bind, then the arguments of Optimizer::set_gradient_factors.
using GivenGradients = std::tuple<nb::list, std::vector<double>, double>;

/// A `pool` is the size of torch's thread pool.
class Engine {
 public:
  Engine(nb::handle host, const std::vector<GroupSpec>& groups, Options options);

  /// Throws StepError while another thread is in a step.
  Optimizer& optimizer();
  /// Like `optimizer`, after setting torch's current stream.
  Optimizer& on_stream();
  TensorBinder& tensors() { return tensors_; }
  StateTracker& states() { return states_; }

  void regroup(const std::vector<GroupSpec>& groups,
               const std::vector<std::optional<std::size_t>>& previous);
  void distribute(const Ranks& group, const std::optional<Ranks>& data,
                  const std::vector<std::optional<Ranks>>& group_data,
                  std::vector<Placement> placements, const std::optional<Zero>& zero,
                  bool broadcast_weights);
  /// Whether an optimizer's `param_groups` and `state` are still what this engine steps.
  bool matches(const nb::list& param_groups, const nb::dict& state, int threads);
  void read_settings(const nb::list& param_groups);
  std::optional<TensorBinder::Bound> bind(const GivenGradients& gradients);

  /// Checks, binds, prepares and steps. Returns false, with nothing done, if the engine is out of
  /// date. optim/step.py has the `listener`.
  bool step(const nb::list& param_groups, const nb::dict& state, const GivenGradients& gradients,
            double grad_multiplier, int pool, std::optional<double> outer_scale, bool overflowed,
            nb::handle listener);
  std::optional<Report> report();
  /// Lines to log, and whether each is a warning. Lines are queued so that a log handler never runs
  /// in the middle of a step.
  std::vector<std::pair<bool, std::string>> take_log();

  /// Ignores a gradient that cannot be read: the step will refuse it on all ranks.
  void gradient_ready(std::size_t index, const TorchTensor& gradient, int pool);
  /// The gradients that stage 2 has sent, and that the engine no longer keeps alive.
  std::vector<std::size_t> take_sent();
  /// Releases one gradient that backward has announced, or all of them.
  void forget_announced(std::optional<std::size_t> index);

  /// Keeps `gradient` alive until it has left the GPU.
  TorchTensor offload_gradient(std::size_t index, TorchTensor gradient,
                               const std::optional<TorchTensor>& sum, int pool);

  /// Calls a function or method with the optimizer. Other threads may run meanwhile, but not use
  /// it.
  template <class Work, class... Args>
  auto without_gil(const Work& work, const Args&... args) {
    Optimizer& core = on_stream();
    const struct Busy {
      ~Busy() { engine.user_ = before; }
      Engine& engine;
      std::thread::id before;
    } busy{*this, std::exchange(user_, std::this_thread::get_id())};
    const nb::gil_scoped_release release;
    return std::invoke(work, core, args...);
  }

  // For Python's cycle collector: a parameter's hook may refer to the optimizer.
  static int traverse(PyObject* self, visitproc visit, void* arg);
  static int clear(PyObject* self);

 private:
  struct SeenGroup {
    const math::RuleInfo* rule;
    std::size_t size;
    nb::dict keys;
  };

  [[nodiscard]] bool is_busy() const {
    return user_ != std::thread::id() && user_ != std::this_thread::get_id();
  }
  std::vector<Group> read_groups(const std::vector<GroupSpec>& specs);
  void remember(const std::vector<GroupSpec>& specs);
  bool same_groups(const nb::list& param_groups);
  Options with_log(Options options);

  std::vector<std::pair<bool, std::string>> log_;
  Host host_;
  TensorReader reader_;
  TensorBinder tensors_;  // Outlives the optimizer, which may still write weights.
  Optimizer optimizer_;
  StateTracker states_;
  std::vector<SeenGroup> groups_;
  bool averages_ = false;
  std::thread::id user_;  // The thread using the optimizer without the GIL. Guarded by the GIL.
  double binding_seconds_ = 0;
};

}  // namespace halfstep::python
