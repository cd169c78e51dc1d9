#include "support/rig.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "math/rule_table.h"

namespace halfstep::test {
namespace {

math::Settings settings_for(int formula, const Hyperparameters& hyperparameters) {
  const auto has_it = [&](const math::RuleInfo& rule) {
    return rule.formulas.back().number >= formula;
  };
  return std::ranges::find_if(math::rules(), has_it)->values(hyperparameters);
}

}  // namespace

std::vector<const cpu::Kernels*> kernel_tables() {
  auto tables = cpu::available_kernels();
  tables.push_back(&cpu::kernels_wide);
  return tables;
}

HostParameter::HostParameter(DType weight_type, const Values& weights, DType gradient_type,
                             const Values& gradients)
    : dtype(weight_type),
      gradient_dtype(gradient_type),
      count(std::ssize(weights)),
      weight(encode(dtype, weights)),
      gradient(encode(gradient_dtype, gradients)),
      extra(weights.size() * extra_size(dtype)),
      exp_avg(weights.size() * size_of(real_dtype(dtype))),
      exp_avg_sq(exp_avg),
      max_exp_avg_sq(exp_avg) {}

void HostParameter::update(const cpu::Kernels& kernels, const Hyperparameters& hyperparameters,
                           i64 step, int formula) {
  const math::Settings settings = settings_for(formula, hyperparameters);
  kernels.update({.gradient = {gradient.data(), count, gradient_dtype},
                  .weight = weight.data(),
                  .weight_dtype = dtype,
                  .extra = extra.data(),
                  .moments = {exp_avg.data(), exp_avg_sq.data(), max_exp_avg_sq.data()},
                  .settings = &settings,
                  .multiplier = 1,
                  .step = step,
                  .formula = formula});
}

Values HostParameter::masters() const {
  Bytes out(exp_avg.size());
  const Segment whole{.count = count,
                      .weight = {.data = const_cast<std::byte*>(weight.data()), .dtype = dtype},
                      .extra = const_cast<std::byte*>(extra.data())};
  cpu::read_master(whole, {}, out.data());
  return decode(real_dtype(dtype), out);
}

Rig::Rig(const cpu::Kernels& kernels) : backend_(cpu::make_backend(kernels)) {}

void Rig::add(HostParameter& p, const Slice& share) {
  const std::size_t real = size_of(real_dtype(p.dtype));
  add({.begin = share.begin,
       .count = (share.end < 0 ? p.count : share.end) - share.begin,
       .weight = {.data = p.weight.data(), .dtype = p.dtype, .present = true},
       .extra = p.extra.data() + share.begin * extra_size(p.dtype),
       .moments = {p.exp_avg.data() + share.begin * real, p.exp_avg_sq.data() + share.begin * real},
       .group = share.group,
       .counted = share.counted},
      {.data = p.gradient.data(), .dtype = p.gradient_dtype, .present = true});
}

void Rig::add(Segment segment, const Operand& gradient) {
  segment.step = &steps_.emplace_back(0);
  settings.groups = larger(settings.groups, segment.group + 1);
  segments_.push_back(segment);
  gradients_.push_back(gradient);
}

Work Rig::work() {
  group_settings_.resize(settings.groups);
  for (const Segment& segment : segments_)
    group_settings_[segment.group] = settings_for(segment.formula, hyperparameters);
  return {.settings = settings,
          .group_settings = group_settings_,
          .segments = segments_,
          .layouts = {},
          .revision = 1,
          .gradients = gradients_,
          .header = {.has_gradients = !gradients_.empty()},
          .threads = threads};
}

Slots Rig::measure() { return backend_->measure(work()); }

const StepRecord& Rig::finish() {
  backend_->decide(work());
  backend_->update(work());
  return backend_->record(0);
}

const StepRecord& Rig::step() {
  measure();
  return finish();
}

std::vector<StepRecord> step_together(const std::vector<Rig*>& ranks) {
  std::vector<Slots> slots;
  for (Rig* rig : ranks) {
    rig->settings.ranks = static_cast<i32>(ranks.size());
    rig->settings.rank = static_cast<i32>(slots.size());
    slots.push_back(rig->measure());
  }
  for (std::size_t from = 0; from < slots.size(); ++from) {
    const std::size_t bytes = slots[from].bytes_per_rank;
    for (const Slots& to : slots) {
      std::memmove(static_cast<char*>(to.data) + from * bytes,
                   static_cast<char*>(slots[from].data) + from * bytes, bytes);
    }
  }
  std::vector<StepRecord> records;
  records.reserve(ranks.size());
  for (Rig* rig : ranks) records.push_back(rig->finish());
  return records;
}

}  // namespace halfstep::test
