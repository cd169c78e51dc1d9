#include "step/parameters.h"

#include <algorithm>
#include <utility>

#include "comm/wire.h"
#include "core/text.h"
#include "math/low_precision.h"
#include "muon/matrix_shape.h"
#include "step/options.h"

namespace halfstep {
namespace {

template <class E>
void check_weight(const std::string& name, const TensorView& weight) {
  const auto flaw = flaw_of(weight);
  require<E>(flaw.empty(), "Parameter '", name, "' ", flaw, ".");
  require<E>(!may_overlap_itself(weight), "Parameter '", name, "' has shape ", weight.shape,
             " and strides ", weight.strides, ", so its elements share memory. Clone it.");
}

/// Which elements share an 8-bit scale, or make a matrix, must not depend on the weight's strides.
DimOrder order_for(const Entry& entry) {
  const bool is_fixed = entry.format.moments == Moments::eight_bit || entry.rule->update.matrices;
  return is_fixed ? row_major(entry.weight.shape.size()) : memory_order(entry.weight);
}

/// Throws for a tensor that holds no matrices. Its blocks are left out, since it may be a shard.
double matrix_cost(const Entry& entry, Matrices matrices) {
  matrices.blocks.clear();
  const auto& shape = entry.weight.shape;
  const auto one = muon::matrix_shape(entry.name, shape, shape.size(), matrices);
  const i64 count = entry.weight.elements() / std::max<i64>(one.elements(), 1);
  return one.cost(matrices.steps.size()) * static_cast<double>(count);
}

void check_same_kind(const Entry& entry, const TensorView& weight) {
  const TensorView& old = entry.weight;
  if (weight.dtype == old.dtype && weight.shape == old.shape && weight.device == old.device) return;
  throw StepError(cat("Parameter '", entry.name, "' was ", describe(old), " and is now ",
                      describe(weight), ", so its state no longer fits. Build a new optimizer,",
                      " and load this one's state into it if you need it."));
}

void validate_group(std::size_t group, const math::RuleInfo& rule,
                    const Hyperparameters& hyperparameters, const Matrices* matrices = nullptr) {
  try {
    validate(hyperparameters, rule);
    if (matrices != nullptr && rule.update.matrices) muon::validate(*matrices);
  } catch (const ArgumentError& error) {
    throw ArgumentError(cat("In parameter group ", group, ", ", error.what()));
  }
}

}  // namespace

Parameters::Parameters(std::vector<Group> groups, const Options& options)
    : seed_(options.seed), takes_host_gradients_(options.offload && options.offload->gradients) {
  for (auto& group : groups) {
    const std::size_t index = groups_.size();
    const math::RuleInfo& rule = math::rule_named(group.rule.empty() ? options.rule : group.rule);
    require(rule.update.fused || !options.offload,
            "offload works with the built-in rules, not with an optimizer that is wrapped.");
    require(!rule.update.matrices || options.matrix_library.multiply, "The rule ", rule.name,
            " needs Options::matrix_library.");
    validate_group(index, rule, group.hyperparameters, &group.matrices);
    groups_.push_back({std::move(group.name), &rule, group.hyperparameters, group.matrices});
    settings_.push_back(rule.values(group.hyperparameters));
    lr_sources_.emplace_back();
    std::size_t position = 0;
    for (Parameter& given : group.parameters) {
      std::string& name = given.name;
      const TensorView& weight = given.weight;
      const auto gradient = std::exchange(given.gradient, std::nullopt);
      if (name.empty()) name = cat("param_groups[", index, "][", position, "]");
      ++position;
      check_weight<ArgumentError>(name, weight);
      if (entries_.empty()) device_ = weight.device;
      if (weight.device != device_) {
        throw ArgumentError(cat("Parameter '", name, "' is on ", weight.device, " but '",
                                entries_[0].name, "' is on ", device_,
                                ". One optimizer steps one device."));
      }
      entries_.push_back({given, static_cast<i32>(index), {}});
      Entry& e = entries_.back();
      e.rule = &rule;
      e.formula = &rule.formula(settings_.back());
      e.format = group.format;
      e.order = order_for(e);
      if (rule.update.matrices) e.cost = matrix_cost(e, group.matrices);
      check_format(e, e.formula->moments);
      gradient_addresses_.emplace_back();
      name_hashes_.emplace_back();
      set_key(entries_.size() - 1, name);
      if (gradient) set_gradient(entries_.size() - 1, *gradient);
    }
  }
  require(!groups_.empty(), "The optimizer got an empty parameter list.");
}

void Parameters::inherit(const Parameters& old,
                         std::span<const std::optional<std::size_t>> previous) {
  require(previous.size() <= entries_.size(), "There are ", entries_.size(), " parameters but ",
          previous.size(), " earlier positions.");
  state_changes_ = old.state_changes_ + 1;
  std::vector<bool> taken(old.entries_.size());
  for (std::size_t i = 0; i < previous.size(); ++i) {
    const auto position = previous[i];
    if (!position) continue;
    const Entry& source = old.at(*position);
    require(!taken[*position], "The state of '", source.name, "' is given to two parameters.");
    taken[*position] = true;
    if (!source.state) continue;
    check_same_kind(source, entries_[i].weight);
    require(source.format == entries_[i].format, "The state of '", source.name,
            "' is in another format. Save it and load it to convert it.");
    require(source.rule == entries_[i].rule, "The state of '", source.name, "' is of the rule ",
            source.rule->name, ", and its new group has ", entries_[i].rule->name, ".");
    entries_[i].state = source.state;
    entries_[i].order = source.order;
    entries_[i].shard = source.shard;
  }
}

void Parameters::set_weight(std::size_t index, const TensorView& weight) {
  Entry& e = entry(index);
  if (weight == e.weight) return;
  check_same_kind(e, weight);
  check_weight<StepError>(e.name, weight);
  e.weight = weight;
  if (!e.state && !e.shard) e.order = order_for(e);
  needs_plan_ = true;
}

void Parameters::set_gradient(std::size_t index, const TensorView& gradient) {
  Entry& e = entry(index);
  const auto flaw = flaw_of(gradient);
  require<StepError>(flaw.empty(), "The gradient of '", e.name, "' ", flaw, ".");
  const bool is_offloaded = takes_host_gradients_ && gradient.device == Device{};
  if (gradient.shape != e.weight.shape || (gradient.device != e.weight.device && !is_offloaded)) {
    throw StepError(cat("Parameter '", e.name, "' is ", describe(e.weight), " but its gradient is ",
                        describe(gradient), ". Their shapes and devices must match."));
  }
  if (e.gradient && e.gradient->dtype == gradient.dtype &&
      e.gradient->strides == gradient.strides && e.gradient->device == gradient.device) {
    e.gradient->data = gradient.data;
  } else {
    e.gradient = gradient;
    needs_plan_ = true;
  }
  gradient_addresses_[index] = gradient.data;
}

bool Parameters::move_gradient(std::size_t index, void* data) {
  auto& gradient = entry(index).gradient;
  if (data == nullptr) return false;
  if (data == gradient_addresses_[index]) return true;
  if (constexpr std::size_t kLead = 4; index + kLead < entries_.size()) {
    const auto* later = &entries_[index + kLead].gradient;  // Callers move them in order.
    __builtin_prefetch(later);
    __builtin_prefetch(reinterpret_cast<const char*>(later + 1) - 1);
  }
  if (!gradient || (takes_host_gradients_ && gradient->device != device_)) return false;
  if ((reinterpret_cast<std::uintptr_t>(data) & (size_of(gradient->dtype) - 1)) != 0) return false;
  gradient->data = gradient_addresses_[index] = data;
  return true;
}

void Parameters::clear_gradient(std::size_t index) {
  Entry& e = entry(index);
  needs_plan_ = needs_plan_ || e.gradient.has_value();
  e.gradient.reset();
  gradient_addresses_[index] = nullptr;
}

void Parameters::swap_gradient(std::size_t index, std::optional<TensorView>& gradient) noexcept {
  auto& held = entries_[index].gradient;
  held.swap(gradient);
  gradient_addresses_[index] = held ? held->data : nullptr;
  needs_plan_ = true;
}

void Parameters::set_role(std::size_t index, bool counted, std::optional<Range> shard) {
  Entry& e = entry(index);
  e.counted = counted;
  e.shard = shard;
  e.mean = {};
  needs_plan_ = true;
}

void Parameters::set_key(std::size_t index, std::string_view name) {
  Entry& e = entry(index);
  name_hashes_[index] = hash_of(name);
  e.key = math::key_of(seed_, name_hashes_[index]);
  needs_plan_ = true;
}

void Parameters::set_seed(u64 seed) {
  seed_ = seed;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    entries_[i].key = math::key_of(seed_, name_hashes_[i]);
  }
  needs_plan_ = true;
}

void Parameters::set_mean(std::size_t index, const Operand& mean) {
  Entry& e = entry(index);
  needs_plan_ = needs_plan_ || e.mean != mean;
  e.mean = mean;
}

std::string Parameters::outline() const {
  std::string text = cat(device_, groups_.size());
  for (const Entry& e : entries_) {
    text += cat("\n", e.name, e.group, e.rule->update.whole_tensors, e.weight.dtype, e.weight.shape,
                dense_strides(e.weight.shape, e.order));
    // The ranks have checked these against the unsplit shape.
    const Matrices& matrices = groups_[e.group].matrices;
    if (e.rule->update.matrices) text += cat(matrices.blocks, matrices.stacked.value_or(false));
  }
  return text;
}

void Parameters::set_state(std::size_t index, std::optional<ParameterState> state) {
  entry(index).state = std::move(state);
  ++state_changes_;
  needs_plan_ = true;
}

void Parameters::set_pending_gradient(std::size_t index, std::optional<Tensor> gradient) {
  if (auto& state = entry(index).state) state->gradient = std::move(gradient);
}

bool Parameters::set_hyperparameters(std::size_t group, const Hyperparameters& hyperparameters) {
  const math::RuleInfo& rule = *this->group(group).rule;
  validate_group(group, rule, hyperparameters);
  const math::Settings settings = rule.values(hyperparameters);
  const math::FormulaInfo* formula = &rule.formula(settings);
  const bool changes = formula != &rule.formula(settings_[group]);
  if (changes) {
    const auto in_group = [group](const Entry& e) {
      return static_cast<std::size_t>(e.group) == group;
    };
    for (const Entry& e : entries_) {
      if (in_group(e)) check_format(e, formula->moments);
    }
    for (Entry& e : entries_) {
      if (in_group(e)) e.formula = formula;
    }
    needs_plan_ = true;
  }
  groups_[group].hyperparameters = hyperparameters;
  settings_[group] = settings;
  return changes;
}

void Parameters::set_lr_source(std::size_t group, const std::optional<TensorView>& lr) {
  std::ignore = this->group(group);
  if (lr && !(flaw_of(*lr).empty() && lr->elements() == 1 && lr->device == device_)) {
    throw ArgumentError(cat("In parameter group ", group,
                            ", a tensor lr must be 1 floating element", " on ", device_, ", not ",
                            describe(*lr), "."));
  }
  lr_sources_[group] =
      lr ? Operand{.data = lr->data, .dtype = lr->dtype, .present = true} : Operand{};
}

void Parameters::read_lr_sources(DeviceOps& ops) {
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    Operand source = lr_sources_[group];
    if (!source.present) continue;
    double copy = 0;
    ops.download(&copy, source.data, size_of(source.dtype));
    source.data = &copy;
    Hyperparameters changed = groups_[group].hyperparameters;
    changed.lr = with_lr_from(settings_[group], source).lr;
    set_hyperparameters(group, changed);
  }
}

const GroupInfo& Parameters::group(std::size_t group) const {
  require(group < groups_.size(), "There is no group ", group, " among ", groups_.size(), ".");
  return groups_[group];
}

std::string Parameters::rule() const {
  return math::common_rule(groups_, [](const GroupInfo& group) { return group.rule->name; });
}

bool Parameters::all_fused() const {
  return std::ranges::all_of(groups_, [](const GroupInfo& g) { return g.rule->update.fused; });
}

bool Parameters::any_matrices() const {
  return std::ranges::any_of(groups_, [](const GroupInfo& g) { return g.rule->update.matrices; });
}

bool Parameters::needs_verdict() const {
  return std::ranges::any_of(groups_, [](const GroupInfo& group) {
    const math::UpdateTraits& update = group.rule->update;
    return !update.fused || update.matrices || update.progresses;
  });
}

const Entry& Parameters::at(std::size_t index) const {
  require(index < entries_.size(), "There is no parameter ", index, " among ", entries_.size(),
          ".");
  return entries_[index];
}

Entry& Parameters::entry(std::size_t index) { return const_cast<Entry&>(at(index)); }

bool Parameters::any_float16() const {
  return std::ranges::any_of(entries_,
                             [](const Entry& e) { return e.weight.dtype == DType::float16; });
}

}  // namespace halfstep
