// The optimizer's parameters: their checked views, groups and state.
#pragma once

#include <halfstep/optimizer.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/device_ops.h"
#include "layout/entry.h"

namespace halfstep {

struct GroupInfo {
  std::string name;
  const math::RuleInfo* rule;
  Hyperparameters hyperparameters;
  Matrices matrices;
};

class Parameters {
 public:
  /// Throws ArgumentError for an invalid group or parameter.
  Parameters(std::vector<Group> groups, const Options& options);

  /// Takes over state from `old`, as Optimizer::regroup describes. Throws if it does not fit.
  void inherit(const Parameters& old, std::span<const std::optional<std::size_t>> previous);

  void set_weight(std::size_t index, const TensorView& weight);
  void set_gradient(std::size_t index, const TensorView& gradient);
  /// Rebinds a gradient laid out like the last one. Returns false if `set_gradient` is needed.
  [[nodiscard]] bool move_gradient(std::size_t index, void* data);
  void clear_gradient(std::size_t index);
  /// Swaps in a gradient without validating it.
  void swap_gradient(std::size_t index, std::optional<TensorView>& gradient) noexcept;
  void set_role(std::size_t index, bool counted, std::optional<Range> shard);
  /// Derives the parameter's stochastic-rounding key from this name.
  void set_key(std::size_t index, std::string_view name);
  /// Derives every parameter's stochastic-rounding key from this seed.
  void set_seed(u64 seed);
  void set_mean(std::size_t index, const Operand& mean);
  void set_state(std::size_t index, std::optional<ParameterState> state);
  /// Sets ParameterState::gradient, which is no change of state.
  void set_pending_gradient(std::size_t index, std::optional<Tensor> gradient);
  /// Returns whether the new hyperparameters select a different formula.
  bool set_hyperparameters(std::size_t group, const Hyperparameters& hyperparameters);
  void set_lr_source(std::size_t group, const std::optional<TensorView>& lr);
  /// Takes the learning rates from their sources, for a decision on the host.
  void read_lr_sources(DeviceOps& ops);

  /// Throws ArgumentError for an index out of range.
  [[nodiscard]] const Entry& at(std::size_t index) const;
  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }
  [[nodiscard]] std::span<const GroupInfo> groups() const { return groups_; }
  [[nodiscard]] const GroupInfo& group(std::size_t group) const;
  /// Each group's hyperparameters, as its rule's kernels read them.
  [[nodiscard]] std::span<const math::Settings> settings() const { return settings_; }
  [[nodiscard]] std::span<const Operand> lr_sources() const { return lr_sources_; }
  /// The name of the rule that all groups share, or else math::kMixedRules.
  [[nodiscard]] std::string rule() const;
  /// False if the caller updates any group.
  [[nodiscard]] bool all_fused() const;
  /// Whether any group's rule is Muon.
  [[nodiscard]] bool any_matrices() const;
  /// Whether the host must see each step's decision to finish that step.
  [[nodiscard]] bool needs_verdict() const;
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool any_float16() const;
  /// The names, groups, shapes, dtypes and device, to tell whether any has changed.
  [[nodiscard]] std::string outline() const;

  /// Each gradient's address, or null. A steady step reads these, and not the much larger entries.
  [[nodiscard]] std::span<void* const> gradient_addresses() const { return gradient_addresses_; }
  /// Whether anything but a gradient's address has changed since `mark_planned`.
  [[nodiscard]] bool needs_plan() const { return needs_plan_; }
  void mark_planned() { needs_plan_ = false; }
  [[nodiscard]] u64 state_changes() const { return state_changes_; }

 private:
  Entry& entry(std::size_t index);

  u64 seed_;
  bool takes_host_gradients_;
  std::vector<Entry> entries_;
  std::vector<void*> gradient_addresses_;
  std::vector<u64> name_hashes_;  // With the seed, these give the rounding keys.
  std::vector<GroupInfo> groups_;
  std::vector<math::Settings> settings_;
  std::vector<Operand> lr_sources_;
  Device device_;
  bool needs_plan_ = true;
  u64 state_changes_ = 0;
};

}  // namespace halfstep
