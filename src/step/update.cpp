#include "step/update.h"

#include <utility>

#include "core/cursor.h"
#include "core/text.h"
#include "step/plan.h"
#include "step/state.h"

namespace halfstep {
namespace {

Start start_of(const Tensor& state) { return {{state.data, kContiguous, state.dtype, true}, 0}; }

}  // namespace

void Update::prepare() {
  free_gradients();
  Cursor cursor;
  std::vector<std::size_t> offsets;
  for (std::size_t i = 0; i < parameters_.entries().size(); ++i) {
    const Entry& entry = parameters_.at(i);
    if (entry.rule->update.fused || !entry.stepped()) continue;
    with_gradients_.push_back(i);
    offsets.push_back(cursor.take(entry.range().size() * size_of(real_dtype(entry.weight.dtype))));
  }
  if (offsets.empty()) return;
  const auto memory = device_.ops().allocate(cursor.end() + 1);
  for (std::size_t k = 0; k < offsets.size(); ++k) {
    const Entry& entry = parameters_.at(with_gradients_[k]);
    parameters_.set_pending_gradient(
        with_gradients_[k],
        state_array(entry, real_dtype(entry.weight.dtype), device_.device(), memory, offsets[k]));
  }
}

void Update::free_gradients() {
  // The caller's allocator frees in the stream's order, and cudaFree need not.
  if (!with_gradients_.empty() && !options_.allocator) device_.ops().finish();
  for (const std::size_t index : std::exchange(with_gradients_, {})) {
    if (index < parameters_.entries().size()) parameters_.set_pending_gradient(index, std::nullopt);
  }
}

math::Verdict Update::run(const Work& work) {
  Backend& backend = device_.backend();
  // The weights' stats are collected before the gather, and so need the whole update first.
  weights_are_due_ = parallel_.sync().sharding().is_sharded() && parameters_.all_fused() &&
                     !parameters_.any_matrices() && work.stats != math::StatsDepth::weights &&
                     backend.begin_update(work);
  if (weights_are_due_) return math::Verdict::update;
  backend.update(work);
  const bool hands_over = !parameters_.all_fused();
  const bool learns_late =
      backend.lag() > 0 && parallel_.lag(backend) > 0 && !parameters_.needs_verdict();
  if (learns_late || backend.capturing()) return math::Verdict::update;
  const StepRecord& record = backend.record(0);
  if (record.decision.verdict != math::Verdict::update) {
    free_gradients();
    return record.decision.verdict;
  }
  if (hands_over) hand_over(record.groups, work.threads);
  if (parameters_.any_matrices()) matrices_.run(work, record);
  return math::Verdict::update;
}

void Update::gather(const Work& work) {
  for (std::size_t i = 0;
       i < parameters_.entries().size() && parallel_.sync().sharding().is_sharded(); ++i) {
    if (parameters_.at(i).shard && parameters_.at(i).stepped()) to_gather_.push_back(i);
  }
  if (std::exchange(weights_are_due_, false)) {
    update_and_gather(work);
  } else if (parameters_.all_fused()) {
    finish(work.threads);
  }
  if (parameters_.needs_verdict()) progress();
}

void Update::progress() {
  for (std::size_t g = 0; g < parameters_.groups().size(); ++g) {
    const GroupInfo& group = parameters_.group(g);
    if (!group.rule->update.progresses) continue;
    const auto& resolved = device_.backend().record(0).settings;
    const double lr = resolved.empty() ? group.hyperparameters.lr : resolved[g].lr;
    parameters_.set_hyperparameters(g, group.rule->progressed(group.hyperparameters, lr));
  }
}

void Update::average(Indices indices) {
  Pass pass;
  for (const std::size_t index : indices) {
    pass.segments.push_back(segment_of(parameters_.at(index), pass.layouts));
  }
  pass.gradients.resize(indices.size());
  device_.backend().run_pass(pass);
}

void Update::update_and_gather(const Work& work) {
  const auto sharded = std::exchange(to_gather_, {});
  std::vector<bool> updated(work.segments.size());
  const auto update = [&](Indices segments) {
    device_.backend().update_segments(work, segments);
    for (const std::size_t segment : segments) updated[segment] = true;
  };
  const auto update_rest = [&] {
    std::vector<std::size_t> rest;
    for (std::size_t i = 0; i < updated.size(); ++i) {
      if (!updated[i]) rest.push_back(i);
    }
    update(rest);
  };
  try {
    parallel_.sync().sharding().start_gather(parameters_.entries(), sharded, update, work.threads);
  } catch (...) {
    update_rest();  // A lost link must not leave this rank's state partly a step ahead.
    throw;
  }
  update_rest();
}

void Update::finish(int threads) {
  const auto updated = std::exchange(pending_, {});
  const auto sharded = std::exchange(to_gather_, {});
  if (!updated.empty()) copy_masters(updated, math::Copy::to_weights, threads);
  if (!updated.empty() && options_.ema) average(updated);
  free_gradients();
  const offload::OffloadBackend* offload = device_.offload();
  if (!sharded.empty()) {
    // A gather is collective, so all of it starts here: each bucket once the CPU has updated it.
    const auto await = [this](Indices bucket) {
      for (const std::size_t index : bucket) device_.wait(index);
    };
    parallel_.sync().sharding().start_gather(parameters_.entries(), sharded,
                                             offload != nullptr ? await : BeforeSending{}, threads);
  }
  if (offload != nullptr && (!sharded.empty() || offload->borrows_gradients())) device_.wait();
}

void Update::check_finished() const {
  require<StepError>(pending_.empty() && to_gather_.empty(),
                     "The last step's update is under way: call finish_step.");
}

void Update::hand_over(std::span<const math::GroupDecision> groups, int threads) {
  std::vector<std::size_t> stepped;
  std::vector<ChunkList> lists(groups.size(), {.threads = threads});
  for (std::size_t i = 0; i < parameters_.entries().size(); ++i) {
    const Entry& entry = parameters_.at(i);
    if (!entry.stepped() || !entry.state || !entry.state->gradient) continue;
    stepped.push_back(i);
    ChunkList& list = lists[entry.group];
    add_copy(list, start_of(*entry.state->gradient),
             {gradient_of(entry, list.layouts), entry.range().begin}, entry.range().size());
  }
  for (std::size_t g = 0; g < lists.size(); ++g) {
    device_.ops().copy(lists[g], math::Copy::scaled, groups[g].multiplier);
  }
  copy_masters(stepped, math::Copy::from_weights, threads);
  pending_ = std::move(stepped);
}

void Update::copy_masters(Indices indices, math::Copy how, int threads) {
  ChunkList list{.threads = threads};
  for (const std::size_t index : indices) {
    const Entry& entry = parameters_.at(index);
    if (!entry.state || !entry.state->master) continue;
    Start to = start_of(*entry.state->master);
    Start from{operand_of(entry.weight, entry.order, entry.name, list.layouts),
               entry.range().begin};
    if (how == math::Copy::to_weights) std::swap(to, from);
    add_copy(list, to, from, entry.range().size());
  }
  device_.ops().copy(list, how, 1);
}

}  // namespace halfstep
