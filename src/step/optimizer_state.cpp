// The part of the public face that reads, makes and restores state.
#include <halfstep/optimizer.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/float_mode.h"
#include "step/state.h"
#include "step/stepper.h"

namespace halfstep {

const ParameterState* Optimizer::state(std::size_t parameter) const {
  const auto& state = parts_->parameters.at(parameter).state;
  return state ? &*state : nullptr;
}

void Optimizer::make_state(std::span<const std::size_t> parameters) {
  Parts& p = *parts_;
  p.check_finished();
  std::vector<std::size_t> distinct;
  std::map<std::size_t, std::optional<ParameterState>> before;
  for (const std::size_t index : parameters) {
    if (before.emplace(index, p.parameters.at(index).state).second) distinct.push_back(index);
  }
  p.release_state();
  for (const std::size_t index : distinct) p.parameters.set_state(index, std::nullopt);
  try {
    allocate_state(p.parameters, distinct, *p.backend, Paging::on_write, 0);
  } catch (...) {
    for (auto& [index, state] : before) p.parameters.set_state(index, std::move(state));
    throw;
  }
}

RunState Optimizer::run_state() {
  RunState state = parts_->scaling.save(*parts_->backend);
  const auto may_round = [](const Entry& entry) { return entry.format != Format{}; };
  if (parts_->options.seed != 0 || std::ranges::any_of(parts_->parameters.entries(), may_round)) {
    state.seed = parts_->options.seed;
  }
  if (!parts_->options.skip_spikes) return state;
  math::NormHistory history = parts_->backend->history();
  for (i32 age = history.count - 1; age >= 0; --age) {
    state.recent_norms.push_back(math::norm_at(history, age));
  }
  state.spikes_in_a_row = history.spikes;
  return state;
}

void Optimizer::set_run_state(const RunState& state) {
  validate(state);
  parts_->journal.restart(parts_->context(), state.steps);
  parts_->watch.forget();
  parts_->scaling.restore(state, *parts_->backend);
  if (state.seed && *state.seed != parts_->options.seed) {
    parts_->backend->release_work();  // A captured step would go on with the old noise.
    parts_->options.seed = *state.seed;
    parts_->parameters.set_seed(*state.seed);
  }
  const auto& guard = parts_->options.skip_spikes;
  if (!guard) return;
  const DefaultFloatMode mode;
  math::NormHistory history{.spikes = state.spikes_in_a_row};
  for (const double norm : state.recent_norms) math::remember_norm(*guard, history, norm);
  parts_->backend->set_history(history);
}

Tensor Optimizer::master(std::size_t parameter) {
  const Entry& entry = parts_->parameters.at(parameter);
  parts_->wait();
  std::vector<Walk> walks;
  const Segment segment = segment_of(entry, walks);
  const DType dtype = real_dtype(entry.weight.dtype);
  const auto own = parts_->backend->copy_master(segment, walks);
  if (!entry.shard) return tensor_like(entry, dtype, entry.weight.device, own, 0);
  parts_->check_layout();
  parts_->shards()->on_all_ranks(parameter, true);
  return whole_of(*parts_->shards(), entry, parameter,
                  {own.get(), dtype, {segment.count}, {}, entry.weight.device});
}

void Optimizer::refresh_masters() {
  parts_->wait();
  std::vector<Walk> walks;
  std::vector<Segment> segments;
  for (const Entry& entry : parts_->parameters.entries()) {
    if (entry.state && entry.state->master) segments.push_back(segment_of(entry, walks));
  }
  for (const Segment& segment : segments) parts_->backend->reset_master(segment, walks);
}

MemoryUse Optimizer::memory() const {
  MemoryUse use{.buffers = parts_->plan.bytes() + parts_->backend->buffer_bytes() +
                           parts_->team.averager().bytes()};
  if (zero::Shards* shards = parts_->team.shards()) {
    use.mean_gradients = shards->rounds().reducer().mean_bytes();
    use.buffers += shards->rounds().reducer().buffer_bytes() + shards->gatherer().buffer_bytes();
  }
  for (const Entry& entry : parts_->parameters.entries()) {
    use.weights += entry.weight.bytes();
    if (entry.gradient) use.gradients += entry.gradient->bytes();
    if (const auto& state = entry.state) {
      use.masters += state->master ? state->master->bytes() : 0;
      for (const Tensor& moment : state->moments) use.moments += moment.bytes();
      for (const Tensor& scales : state->scales) use.moments += scales.bytes();
      use.buffers += state->step.bytes() + (state->gradient ? state->gradient->bytes() : 0);
    }
  }
  return use;
}

}  // namespace halfstep
