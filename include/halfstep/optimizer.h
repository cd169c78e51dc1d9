// The optimizer: unscale, overflow check, norm, clip and update of float32 masters, in two passes.
#pragma once

#include <halfstep/communicator.h>
#include <halfstep/error.h>
#include <halfstep/loss_scale.h>
#include <halfstep/options.h>
#include <halfstep/placement.h>
#include <halfstep/report.h>
#include <halfstep/state.h>
#include <halfstep/stragglers.h>
#include <halfstep/tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace halfstep {

/// A value of the caller's for the run log: a number, or a tensor of one element.
struct LogValue {
  std::string name;
  std::variant<double, TensorView> value;
};

struct LossScaleStatus {
  bool undecided = false;  ///< Whether `expect_float16` would turn a scale on.
  /// Changes whenever the scale in force may have changed. Empty while the scale is a constant 1.
  std::optional<std::uint64_t> epoch{};
};

/// Parameters are numbered from 0 across the groups, in the order given. The caller keeps their
/// memory alive. Use an optimizer from one thread at a time; separate ones are independent.
class Optimizer {
 public:
  /// Throws ArgumentError for a bad option, hyperparameter or tensor.
  explicit Optimizer(std::vector<Group> groups, Options options = {});
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  ~Optimizer();

  // Taking a step.

  /// The factor to multiply the loss by. With a loss scale, `step` refuses gradients unless this
  /// was called since the last step. The factor stays the same until that step.
  [[nodiscard]] double begin_backward();
  /// Like `begin_backward`, without waiting for a GPU. Returns a live float64 scalar on the
  /// parameters' device, or nothing if the factor is 1.
  [[nodiscard]] std::optional<Tensor> begin_backward_on_device();
  /// Turns the automatic loss scale on, for float16 arithmetic on wider weights. A dynamic scale
  /// that was loaded since the last step carries on.
  void expect_float16();
  /// The cudaStream_t of all later GPU work, which also waits for the optimizer's earlier work.
  /// At first it is the default stream.
  void set_stream(void* stream);
  /// Binds a gradient until it is set again or cleared. Any strides and floating dtype will do;
  /// only averaging and `clip_gradients` write to gradients.
  void set_gradient(std::size_t parameter, const TensorView& gradient);
  /// A cheaper `set_gradient` for a gradient laid out like the last one. Returns false if
  /// `set_gradient` is needed after all.
  [[nodiscard]] bool move_gradient(std::size_t parameter, void* data);
  void clear_gradient(std::size_t parameter);
  /// Gradient i counts `factors[i]` times, until this is called again; empty is all ones. Equal
  /// factors cost nothing. If the caller has clipped the gradients by `clipped_by`, here or in
  /// memory, the report and the spike guard get the norm from before that.
  void set_gradient_factors(std::vector<double> factors, double clipped_by = 1);
  /// A factor that differs within a data-parallel group is applied by the step, and is then 1.
  [[nodiscard]] const std::vector<double>& gradient_factors() const;
  /// Follows a weight that moved in memory. Its dtype, shape and device must be as before.
  void set_weight(std::size_t parameter, const TensorView& weight);
  /// Runs a step's checks and allocates missing state, as `step` does itself. Not collective.
  void prepare(const StepOptions& options = {});
  /// Updates every parameter that has a gradient, or none. Throws StepError or ArgumentError
  /// before changing anything, and NonFiniteError after a skip. On a GPU it only queues the step,
  /// and that error and the log lines come from the second call after it.
  void step(const StepOptions& options = {});
  /// With the rule "external", `step` waits for its decision and changes no weight of such a group.
  /// This lists the parameters left to update, on any rank: none after a skip. The caller updates
  /// each one's `master`, or else its weight, from its `gradient`. Under ZeRO one rank has all of
  /// such a parameter's state.
  [[nodiscard]] const std::vector<std::size_t>& pending() const;
  /// Rounds the masters into the weights. Under ZeRO it is collective, and gathers them.
  void finish_step(int threads = 0);
  /// Waits for the last step, and returns its report. Empty before the first. After replays of a
  /// CUDA graph, their errors and log lines come from here.
  [[nodiscard]] std::optional<Report> report();

  // The run log. These calls are local, and what they add goes with the last step.

  /// Opens `log_path` now, not in `distribute` or the first step. Throws ArgumentError on failure.
  void open_log();
  /// A tensor on the parameters' GPU is read in its stream's order, with no wait.
  void log(const std::vector<LogValue>& values);
  /// Logs the result of `check_replicas`. Any mismatch is also a warning, and part of the report.
  void log_replicas(const std::vector<Mismatch>& mismatches);
  void log_stragglers(const StragglerReport& report);
  /// On a GPU the log is two steps behind. This waits and writes them, as the destructor does.
  void flush_log();

  // Several ranks. These calls are collective, and after `distribute` so is `step`: an error on
  // one rank is thrown on all.

  /// Compares the ranks' options and placements (one for each parameter, or none for replicas of
  /// the whole), decides which rank counts each tensor in the norm, and broadcasts rank 0's weights
  /// in each data-parallel group. Call it again after `regroup` changes the parameters.
  void distribute(const Parallel& parallel, std::vector<Placement> placements = {});
  /// False once `regroup` has changed the parameters of a distributed optimizer.
  [[nodiscard]] bool knows_layout() const;
  /// Stands in for `step` on a rank that cannot take it, so that all ranks throw this error.
  void abort_step(const Error& error);
  /// The unscaled norm of each parameter's gradient in the unsplit model. Empty if no rank has one.
  [[nodiscard]] std::vector<std::optional<double>> grad_norms(int threads = 0);
  /// Scales the gradients in place, as torch's `clip_grad_norm_` does, and returns their norm in
  /// the unsplit model. It takes no step, makes no state, and ignores the loss scale. ZeRO refuses
  /// it. `known` has the norms of gradients that the caller keeps, and scales, itself.
  double clip_gradients(double max_norm, double norm_type = 2, int threads = 0,
                        std::span<const std::optional<double>> known = {});

  // Queries about the gradients that a data-parallel group averages, without loss scale or factors.
  // One rank may query alone: the others answer when they query or step. Between a query and the
  // step, call `set_gradient` for a gradient that changes.

  [[nodiscard]] bool is_averaged(std::size_t parameter) const;
  /// The norm of each local parameter's mean gradient. Empty where there is none.
  [[nodiscard]] std::vector<std::optional<double>> mean_norms(double norm_type, int threads = 0);
  /// A copy of one mean, in float32 or wider. With `to_edit` it throws StepError unless all ranks
  /// ask for it, so that each can give an edited copy in place of its own gradient.
  [[nodiscard]] std::optional<Tensor> mean_gradient(std::size_t parameter, bool to_edit = false,
                                                    int threads = 0);
  /// Call this before giving a gradient that may come from `mean_gradient`. It drops what was sent
  /// of the old one. `step` throws StepError unless all ranks do so after the same reads.
  void note_gradient_replaced(std::size_t parameter);
  /// Returns once the other ranks of the data-parallel groups have entered a step or a query.
  void wait_for_others();

  // ZeRO, which `distribute` turns on.
  // A step alone sends all gradients; the first three calls let them travel while backward runs.

  /// As `set_gradient`, for a gradient that this backward pass has finished. It must stay as it is
  /// until `end_backward`. At stage 1, call `set_gradient` if it changes after that.
  void gradient_ready(std::size_t parameter, const TensorView& gradient, int threads = 0);
  /// As `gradient_ready`, but a large gradient on the host is sent from where it lies, uncopied.
  /// The optimizer keeps `gradient.owner` meanwhile, which may be until the step. At stage 2, do
  /// not write to the memory until the owner is released or the gradient discarded. On a GPU the
  /// owner is released once the current stream is ordered after the gradient's last read.
  void lend_gradient(std::size_t parameter, const Tensor& gradient, int threads = 0);
  /// Sends the rest of this pass. Call it before other work on the data-parallel communicators.
  /// Returns those of this rank's `missing` gradients that all others are known to lack too.
  std::vector<std::size_t> end_backward(int threads = 0, std::span<const std::size_t> missing = {});
  /// At stage 2, a gradient that has been sent is cleared, and added to this rank's shard of the
  /// mean. This lists the gradients sent since the last call, so that their memory can be reused.
  /// On a GPU the current stream first waits until they are copied, unless they were lent.
  [[nodiscard]] std::vector<std::size_t> take_sent_gradients();
  /// Whether the means hold gradients sent at stage 2. A step uses them up.
  [[nodiscard]] bool holds_gradients() const;
  /// Drops the sent gradients. `step` throws StepError unless all ranks do so after the same pass.
  /// Without ZeRO, call it on clearing gradients that a query has averaged, for the same check.
  void discard_gradients();
  /// Like `discard_gradients`, for one parameter. With a `factor`, its sum is multiplied instead.
  void edit_sent_gradient(std::size_t parameter, std::optional<double> factor);
  /// With `overlap_gather` or `Offload::overlap`, waits for one weight, or for all and the state.
  /// Not collective. The order of these calls is that in which the CPU updates the next time.
  void wait(std::optional<std::size_t> parameter = std::nullopt);
  /// The elements whose state this rank has. Empty unless the parameter is sharded.
  [[nodiscard]] std::optional<Range> shard(std::size_t parameter) const;
  /// The non-empty shards of all ranks of the data-parallel group. Empty unless it is sharded.
  [[nodiscard]] std::vector<Shard> owners(std::size_t parameter) const;
  /// A hash that tells this rank's shards from other models' and partitions'. Empty without shards.
  [[nodiscard]] std::optional<std::uint64_t> shard_signature() const;
  /// The strides that the parameter's whole state has, and in whose order shards are counted.
  [[nodiscard]] std::vector<std::int64_t> state_strides(std::size_t parameter) const;
  /// Collective over the data-parallel group. Returns a copy if sharded, else the live state.
  [[nodiscard]] std::optional<ParameterState> whole_state(std::size_t parameter);

  // Offload.

  /// With `Offload::gradients`, starts to move a GPU gradient to the host, and returns where it
  /// will be. Pass that to `set_gradient`, and keep it until the step. A later micro-batch passes
  /// it as `sum`, and is added in float32. `gradient.owner` is released once the GPU memory is free
  /// to use.
  [[nodiscard]] Tensor offload_gradient(std::size_t parameter, const Tensor& gradient,
                                        const std::optional<TensorView>& sum = {}, int threads = 0);
  /// Waits until the results of `offload_gradient` can be read. Only the optimizer writes to them.
  void wait_for_gradients();
  /// With `Offload::path`, takes the disk space of the state that is still to be made, or throws.
  void reserve_state();
  /// Throws StepError if an update has failed half-way, as after an I/O error. So do steps and
  /// saves.
  void check_intact() const;
  /// Ends that refusal. Call it after replacing all state and weights, as `load` does.
  void mark_restored();
  /// Moves the state from the GPU to the host, or from anywhere to a scratch file in the folder
  /// `path`, and frees the step's buffers. It is local. Saves and loads work meanwhile.
  void sleep(const std::string& path = "");
  /// Brings the state back, as a step would. Earlier views of the state are stale after either
  /// call.
  void wake();
  [[nodiscard]] bool is_asleep() const;

  // Settings.

  [[nodiscard]] const Hyperparameters& hyperparameters(std::size_t group) const;
  /// Settings that need another formula, such as `amsgrad`, make a captured step stale.
  void set_hyperparameters(std::size_t group, const Hyperparameters& hyperparameters);
  /// `Options::rule`, or else the rule of one group.
  [[nodiscard]] const std::string& rule(std::optional<std::size_t> group = std::nullopt) const;
  [[nodiscard]] std::optional<double> max_grad_norm() const;
  /// All ranks must set the same value. A captured step keeps the value that it had.
  void set_max_grad_norm(std::optional<double> norm);
  /// The first group's learning rate.
  [[nodiscard]] double lr() const;
  /// Sets all groups' learning rate, also for later replays of a captured step.
  void set_lr(double lr);
  /// Makes each step read the group's learning rate from one element on the parameters' device.
  void set_lr_source(std::size_t group, const std::optional<TensorView>& lr);
  [[nodiscard]] double loss_scale();
  /// The scale in force as a live float64 scalar, and what is known of it. Neither waits for a GPU.
  [[nodiscard]] Tensor loss_scale_on_device();
  [[nodiscard]] LossScaleStatus loss_scale_status();
  /// Pins the loss scale; empty unpins it. After `begin_backward`, it takes effect after that step.
  void override_loss_scale(std::optional<double> scale);

  // Parameters and state.

  [[nodiscard]] std::size_t size() const;
  /// The device of the weights.
  [[nodiscard]] Device device() const;
  [[nodiscard]] const Parameter& parameter(std::size_t parameter) const;
  /// Replaces the groups. New parameter i keeps the state of old parameter `previous[i]`; if that
  /// is empty or past the end, it starts afresh. The loss scale and counters carry on.
  void regroup(std::vector<Group> groups, std::span<const std::optional<std::size_t>> previous);
  /// Null until the parameter's first step with a gradient.
  [[nodiscard]] const ParameterState* state(std::size_t parameter) const;
  /// Gives these parameters new state, all zero, for instance to copy a saved one into.
  /// `all_moments` includes those that the present settings leave unused.
  void make_state(std::span<const std::size_t> parameters, bool all_moments = false);
  /// Gives these parameters' state the moments that the present settings leave unused, or frees
  /// those.
  void keep_spare_moments(std::span<const std::size_t> parameters, bool keep);
  /// With `Options::ema`, starts the averages that these parameters' state lacks, as a step would.
  void start_averages(std::span<const std::size_t> parameters);
  /// A counter that changes whenever a parameter gets or loses state.
  [[nodiscard]] std::uint64_t state_version() const;
  [[nodiscard]] RunState run_state();
  /// A saved dynamic scale is taken only if this optimizer has one.
  void set_run_state(const RunState& state);
  /// A copy of the master weight: float32, or float64 for a float64 weight. Collective under ZeRO.
  [[nodiscard]] Tensor master(std::size_t parameter);
  /// The whole average. Empty while it equals the master. Collective under ZeRO, and else live.
  [[nodiscard]] std::optional<Tensor> average(std::size_t parameter);
  /// How far the last step moved the averages toward the masters, as a live float64 scalar: 0 if it
  /// did not. With it the caller can average other tensors, and need not wait for a GPU.
  [[nodiscard]] Tensor ema_rate_on_device();
  /// Sets every master to its weight.
  void refresh_masters();
  [[nodiscard]] MemoryUse memory() const;

 private:
  friend class StateView;

  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Convert a rule's 8-bit moment number `moment` to and from float32, in contiguous host memory.
void decode_moment(const std::string& rule, std::size_t moment, const TensorView& codes,
                   const TensorView& scales, const TensorView& values);
void encode_moment(const std::string& rule, std::size_t moment, const TensorView& codes,
                   const TensorView& scales, const TensorView& values);

/// Throws ArgumentError for a counter or scale out of range.
void validate(const RunState& state);

}  // namespace halfstep
