#include "step/matrix_update.h"

#include <algorithm>
#include <map>

#include "core/cursor.h"
#include "step/plan.h"
#include "zero/async_collective.h"

namespace halfstep {
namespace {

/// A part of the row-major tensor at `data` as one view, if it is a box.
std::optional<TensorView> box_view(void* data, DType dtype, const Part& part) {
  if (data == nullptr || part.flat) return std::nullopt;
  TensorView view{data, dtype, {}, dense_strides(part.shape, row_major(part.shape.size()))};
  for (std::size_t d = 0; d < part.shape.size(); ++d) {
    if (part.indices[d].size() > 1) return std::nullopt;
    view.data =
        at_offset<char>(view.data, part.indices[d][0].begin * view.strides[d] * size_of(dtype));
    view.shape.push_back(part.indices[d][0].size());
  }
  return view;
}

}  // namespace

void MatrixUpdate::forget() {
  assigned_.reset();
  release_scratch();
}

void MatrixUpdate::release_scratch() {
  memory_.reset();
  scratch_ = {};
}

std::vector<std::size_t> MatrixUpdate::stepped() const {
  std::vector<std::size_t> found;
  for (std::size_t i = 0; const Entry& entry : parameters_.entries()) {
    if (entry.rule->update.matrices && entry.stepped() && entry.range().size() > 0)
      found.push_back(i);
    ++i;
  }
  return found;
}

void MatrixUpdate::assign_owners(bool failed) {
  enum State : std::uint8_t { same, changed, has_failed };
  const auto indices = stepped();
  const State own = failed ? has_failed : indices == assigned_ ? same : changed;
  if ((parallel_.alone() ? own : std::ranges::max(gather_values(parallel_.group(), own))) !=
      changed)
    return;

  assigned_.reset();
  memory_.reset();
  holdings_.clear();
  const auto& placements = parallel_.placements();
  // On several ranks, `distribute` has checked these shapes.
  for (const std::size_t i : indices) {
    const Entry& entry = parameters_.at(i);
    const Matrices& matrices = parameters_.group(entry.group).matrices;
    const Placement placement = placements.empty() ? Placement{cat(i)} : placements[i];
    Part part = part_of(placement, entry.weight);
    auto shape = muon::matrix_shape(entry.name, part.shape, entry.weight.shape.size(), matrices);
    holdings_.push_back({i, placement.name, placement.instance, std::move(part), std::move(shape),
                         matrices.steps.size(),
                         entry.weight.dtype == DType::float64 ? DType::float64 : DType::bfloat16});
  }
  Communicator& group = parallel_.group();
  const muon::Assignments assigned =
      muon::assign_owners(group, holdings_, device_.device().type != DeviceType::cpu);
  schedule_ = muon::schedule(assigned, holdings_, group.rank());
  assigned_ = indices;
}

void MatrixUpdate::prepare(int threads) {
  if (memory_ || !assigned_) return;
  const muon::NewtonSchulz iteration(library_, device_.device(), device_.ops(), threads);
  std::size_t most = 0;
  for (const muon::Phase& phase : schedule_.phases) {
    for (const auto& batch : batches_of(phase)) {
      const auto [group, dtype, rows, columns] = batch[0].kind;
      most = std::max(most, iteration.bytes(std::ssize(batch), rows, columns, dtype));
    }
  }
  memory_ = scratch_.at_least(schedule_.bytes + most + 1, device_.ops());
}

char* MatrixUpdate::at(muon::ScratchAddress address) const {
  return memory_ ? at_offset<char>(memory_.get(), schedule_.offset_of(address)) : nullptr;
}

// The host takes one matrix at a time, so that its bits do not depend on which others a rank has.
std::vector<std::vector<MatrixUpdate::Block>> MatrixUpdate::batches_of(
    const muon::Phase& phase) const {
  std::vector<Block> blocks;
  for (const muon::WholeMatrix& matrix : phase.matrices) {
    const muon::Holding& held = holdings_[matrix.holding];
    for (const auto& [first, rows, columns] : held.shape.blocks) {
      void* data = at({matrix.at.buffer, matrix.at.offset + first * size_of(held.dtype)});
      blocks.push_back(
          {{parameters_.at(held.parameter).group, held.dtype, rows, columns},
           {data, held.dtype, {rows, columns}, {held.shape.columns, 1}, device_.device()}});
    }
  }
  std::ranges::stable_sort(blocks, {}, &Block::kind);
  std::vector<std::vector<Block>> batches;
  for (Block& block : blocks) {
    const bool joins = device_.device().type != DeviceType::cpu && !batches.empty() &&
                       batches.back()[0].kind == block.kind;
    (joins ? batches.back() : batches.emplace_back()).push_back(std::move(block));
  }
  return batches;
}

Pass MatrixUpdate::pass_of(std::span<const muon::Job> jobs, bool first, const Work& work) const {
  const math::RuleInfo& sgd = math::rule_named("sgd");
  Pass pass;
  for (const muon::Job& job : jobs) {
    const muon::Holding& held = holdings_[job.holding];
    const Entry& entry = parameters_.at(held.parameter);
    const Operand scratch = shard_operand(at(job.at), held.dtype, job.elements);
    Segment& segment =
        pass.segments.emplace_back(narrowed(segment_of(entry, pass.layouts), job.elements));
    if (first) {
      segment.weight = scratch;
      segment.extra = segment.average = nullptr;
      segment.low_precision = held.dtype == DType::bfloat16;
      pass.gradients.push_back(gradient_of(entry, pass.layouts));
      continue;
    }
    segment.formula = static_cast<std::uint8_t>(sgd.formula({}).number);
    segment.moments[0] = segment.scales[0] = nullptr;
    segment.format = Moments::fp32;
    segment.low_precision = segment.weight.dtype == DType::bfloat16 && segment.extra == nullptr;
    pass.gradients.push_back(scratch);
    if (work.stats == math::StatsDepth::weights) pass.stats.push_back(held.parameter);
  }
  return pass;
}

void MatrixUpdate::move(std::span<const muon::Packing> packings, bool packs, int threads) {
  std::map<DType, ChunkList> lists;
  for (const auto& [tensor, part, dtype, message] : packings) {
    ChunkList& list = lists.try_emplace(dtype, ChunkList{.threads = threads}).first->second;
    const auto place = static_cast<i64>(schedule_.offset_of(message) / size_of(dtype));
    if (const auto box = box_view(at(tensor), dtype, part)) {
      const Operand operand =
          operand_of(*box, row_major(box->shape.size()), "A piece", list.layouts);
      add_chunks(list.chunks, {operand, 0, part.elements(), place});
      continue;
    }
    const Operand whole{at(tensor), kContiguous, dtype, true};
    for_each_run(part, [&](i64 local, i64 global, i64 count) {
      add_chunks(list.chunks, {whole, global, count, place + local});
    });
  }
  for (const auto& [dtype, list] : lists) {
    packs ? device_.ops().pack(list, memory_.get(), nullptr)
          : device_.ops().unpack(list, memory_.get());
  }
}

void MatrixUpdate::orthogonalise(const muon::Phase& phase, int threads,
                                 const std::function<void()>& meanwhile) {
  const auto batches = batches_of(phase);
  DeviceContext::Sample sample;
  for (const auto& batch : batches) {
    for (const Block& block : batch) {
      sample.add(operand_of(block.view, row_major(2), "A matrix", sample.layouts),
                 {0, block.view.elements()}, sample.groups);
    }
  }
  const std::vector<double> norms = device_.norms(sample, 2, threads);
  const muon::NewtonSchulz iteration(library_, device_.device(), device_.ops(), threads);
  for (std::size_t done = 0; const auto& batch : batches) {
    std::vector<TensorView> views(batch.size());
    std::ranges::transform(batch, views.begin(), &Block::view);
    const GroupInfo& group = parameters_.group(std::get<0>(batch[0].kind));
    iteration.run({views, std::span(norms).subspan(done, batch.size()), group.matrices,
                   group.hyperparameters.eps},
                  at_offset<char>(memory_.get(), schedule_.bytes));
    done += batch.size();
    meanwhile();
  }
}

void MatrixUpdate::run(const Work& work, const StepRecord& record) {
  const std::vector<math::GroupDecision> clipping = record.groups;
  std::vector<math::GroupDecision> plain = clipping;
  for (math::GroupDecision& group : plain) group.multiplier = 1;
  // With no momentum, SGD's decay is the decoupled one.
  std::vector<math::Settings> descent;
  for (const math::Settings& own :
       record.settings.empty() ? work.group_settings : std::span(record.settings)) {
    descent.push_back({own.lr, own.weight_decay});
    descent.back().own[math::Sgd<false>::cautious] = own.own[math::Muon::cautious];
  }
  const auto run_pass = [&](std::span<const muon::Job> jobs, bool first) {
    if (jobs.empty()) return;
    Pass pass = pass_of(jobs, first, work);
    pass.settings = first ? work.group_settings : descent;
    pass.groups = first ? clipping : plain;
    device_.backend().run_pass(pass);
  };

  DeviceOps& ops = device_.ops();
  std::map<std::size_t, zero::AsyncCollective> in_flight;
  for (std::size_t number = 0; const muon::Phase& phase : schedule_.phases) {
    if (phase.awaits) {
      in_flight.at(*phase.awaits).finish();
      in_flight.erase(*phase.awaits);
    }
    run_pass(phase.first_passes, true);
    for (const auto& [holding, address, has_gaps] : phase.matrices) {
      const muon::Holding& held = holdings_[holding];
      if (has_gaps) ops.clear(at(address), held.shape.elements() * size_of(held.dtype));
    }
    move(phase.unpacks, false, work.threads);
    orthogonalise(phase, work.threads, [&] {
      for (const auto& [start, exchange] : in_flight) exchange.poll();
    });
    move(phase.packs, true, work.threads);
    if (phase.exchanges) {
      zero::Transfers transfers(parallel_.group());
      for (const auto& [rank, address, bytes] : phase.to) transfers.to[rank] = {at(address), bytes};
      for (const auto& [rank, address, bytes] : phase.from)
        transfers.from[rank] = {at(address), bytes};
      in_flight.try_emplace(number, parallel_.group(), device_.device(), ops, memory_)
          .first->second.exchange(std::move(transfers));
    }
    run_pass(phase.second_passes, false);
    ++number;
  }
  ops.join();
  device_.backend().end_passes();
}

}  // namespace halfstep
