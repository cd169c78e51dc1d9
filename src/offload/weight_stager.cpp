#include "offload/weight_stager.h"

#include "core/cursor.h"

namespace halfstep::offload {
namespace {

bool travels(const Operand& gradient) { return gradient.present && !gradient.on_host; }

std::size_t staged_bytes(const Segment& segment, const Operand& gradient) {
  Cursor cursor;
  cursor.take(segment.count * size_of(segment.weight.dtype));
  if (travels(gradient)) cursor.take(segment.count * size_of(gradient.dtype));
  return cursor.end();
}

}  // namespace

void WeightStager::reserve(std::span<const Segment> segments, std::span<const Operand> gradients) {
  std::size_t bytes = 0;
  for (std::size_t s = 0; s < segments.size(); ++s)
    bytes += staged_bytes(segments[s], gradients[s]);
  pool_.grow_for(bytes);
}

void WeightStager::download(PassCutter& cutter, const Pass& pass, std::size_t turn) {
  auto& [batch, weights] = staged_[turn % kBuffers];
  PinnedBuffer& buffer = pool_[turn];
  cutter.next(batch, pool_.buffer_bytes(), staged_bytes);
  batch.layouts = pass.layouts;  // A gradient on the host may be strided.
  weights.clear();
  Cursor cursor;
  const auto fetch = [&](Operand& tensor, Range range) {
    const Transfer transfer{tensor, range, cursor.take(range.size() * size_of(tensor.dtype))};
    buffer.download(transfer, pass.layouts);
    tensor = shard_operand(at_offset<char>(buffer.data(), transfer.offset), tensor.dtype, range);
    return transfer;
  };
  for (std::size_t s = 0; s < batch.segments.size(); ++s) {
    Segment& segment = batch.segments[s];
    const Range range{segment.begin, segment.begin + segment.count};
    const Transfer weight = fetch(segment.weight, range);
    if (batch.gradients[s].present) weights.push_back(weight);  // The others are only averaged.
    if (travels(batch.gradients[s])) fetch(batch.gradients[s], range);
  }
}

void WeightStager::run(const Pass& pass, const VisitBatch& visit, const VisitBatch& landed) {
  reserve(pass.segments, pass.gradients);
  PassCutter cutter(pass);
  std::size_t started = 0;
  std::size_t ended = 0;
  const auto end_oldest = [&] {
    if (landed) {
      pool_[ended].wait_on_host();
      landed(staged_[ended % kBuffers].batch);
    }
    ++ended;
  };
  pool_.use([&] {
    if (!cutter.done()) download(cutter, pass, started++);
    for (std::size_t turn = 0; turn < started; ++turn) {
      if (started - ended == kBuffers) end_oldest();
      if (!cutter.done()) download(cutter, pass, started++);
      const auto& [batch, weights] = staged_[turn % kBuffers];
      pool_[turn].wait_on_host();
      visit(batch);
      if (!landed) continue;
      for (const Transfer& weight : weights) pool_[turn].upload(weight, pass.layouts);
    }
    while (ended < started) end_oldest();
  });
}

}  // namespace halfstep::offload
