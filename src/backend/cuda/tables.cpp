#include "backend/cuda/tables.h"

#include <algorithm>

#include "core/cursor.h"

namespace halfstep::cuda {

Packing::Packing(const Work& work)
    : groups(work.group_settings.size()), segments(work.segments.size()) {
  Cursor input;
  input.take(groups * sizeof(math::Settings));
  lr_sources_at = input.take(groups * sizeof(Operand));
  gradients_at = input.take(segments * sizeof(Operand));
  input_bytes = input.end();

  Cursor result;
  result.take(sizeof(math::Decision));
  groups_at = result.take(groups * sizeof(math::GroupDecision));
  resolved_at = result.take(groups * sizeof(math::Settings));
  faults_at = result.take(segments * sizeof(math::Faults));
  tensor_stats_at = result.take(segments * sizeof(math::TensorStats));
  result_bytes = result.end();
}

void Packing::write_input(const Work& work, void* input) const {
  std::ranges::copy(work.group_settings, at_offset<math::Settings>(input, 0));
  std::fill_n(at_offset<Operand>(input, lr_sources_at), groups, Operand{});
  std::ranges::copy(work.lr_sources, at_offset<Operand>(input, lr_sources_at));
  std::ranges::copy(work.gradients, at_offset<Operand>(input, gradients_at));
}

void Packing::point_at_input(StepArgs& args, void* input) const {
  args.lr_sources = at_offset<Operand>(input, lr_sources_at);
  args.gradients = at_offset<Operand>(input, gradients_at);
}

void Packing::point_at_result(StepArgs& args, void* result) const {
  args.decision = at_offset<math::Decision>(result, 0);
  args.groups = at_offset<math::GroupDecision>(result, groups_at);
  args.resolved = at_offset<math::Settings>(result, resolved_at);
  args.faults = at_offset<math::Faults>(result, faults_at);
  args.tensor_stats = at_offset<math::TensorStats>(result, tensor_stats_at);
}

void Packing::read_result(void* result, math::StatsDepth stats, StepRecord& record) const {
  StepArgs parts{};
  point_at_result(parts, result);
  record.decision = *parts.decision;
  const math::Verdict verdict = record.decision.verdict;
  record.groups.assign(parts.groups,
                       parts.groups + (verdict == math::Verdict::refused ? 0 : groups));
  record.settings.assign(parts.resolved, parts.resolved + record.groups.size());
  record.faults.assign(parts.faults,
                       parts.faults + (verdict == math::Verdict::non_finite ? segments : 0));
  record.tensor_stats.assign(
      parts.tensor_stats, parts.tensor_stats + (math::wants_stats(stats, verdict) ? segments : 0));
}

Tables::Tables(const Work& work, Queue& queue)
    : revision(work.revision),
      ranks(work.settings.ranks),
      packing(work),
      chunks(cut_into_chunks(work.segments)) {
  Cursor cursor;
  const std::size_t segments_at = cursor.take(work.segments.size_bytes());
  const std::size_t chunks_at = cursor.take(std::span(chunks).size_bytes());
  const std::size_t layouts_at = cursor.take(work.layouts.size_bytes());
  const std::size_t result_at = cursor.take(packing.result_bytes);
  std::vector<char> image(cursor.end());
  const std::size_t input_at = cursor.take(packing.input_bytes);
  const std::size_t slots_at = cursor.take(math::bytes_per_rank(work.settings) * ranks);
  const std::size_t merged_at = cursor.take((packing.groups + 1) * sizeof(math::Merged));
  bytes = cursor.end();

  std::ranges::copy(work.segments, at_offset<Segment>(image.data(), segments_at));
  std::ranges::copy(chunks, at_offset<Chunk>(image.data(), chunks_at));
  std::ranges::copy(work.layouts, at_offset<StridedLayout>(image.data(), layouts_at));
  memory = queue.allocate(bytes);
  void* base = memory.get();
  queue.upload(base, image.data(), image.size());

  input = at_offset<char>(base, input_at);
  args.segment_count = std::ssize(work.segments);
  args.chunk_count = std::ssize(chunks);
  args.segments = at_offset<Segment>(base, segments_at);
  args.chunks = at_offset<Chunk>(base, chunks_at);
  args.layouts = at_offset<StridedLayout>(base, layouts_at);
  args.given = at_offset<math::Settings>(input, 0);
  args.slots = at_offset<char>(base, slots_at);
  args.merged = at_offset<math::Merged>(base, merged_at);
  for (const Segment& segment : work.segments) {
    if (!segment.low_precision) continue;
    (segment.format == Moments::eight_bit ? args.eight_bit_formulas : args.wider_formulas) |=
        1U << segment.formula;
  }
  packing.point_at_input(args, input);
  packing.point_at_result(args, at_offset<char>(base, result_at));
}

bool Tables::suits(const Work& work) const {
  return revision == work.revision && ranks == work.settings.ranks &&
         packing.groups == work.group_settings.size();
}

}  // namespace halfstep::cuda
