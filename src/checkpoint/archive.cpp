#include "checkpoint/archive.h"

#include <algorithm>
#include <atomic>

#include "math/low_precision.h"

namespace halfstep::checkpoint {
namespace {

/// The part's runs, in ascending order.
std::vector<Move> runs_of(const Part& part) {
  std::vector<Move> runs;
  for_each_run(part, [&](i64 local, i64 global, i64 count) {
    runs.push_back({local, global, count, nullptr, nullptr});
  });
  return runs;
}

/// Calls `visit(local, global, count, place in the piece)` for the overlap of `wanted` and `piece`.
template <class Visit>
void intersect(const std::vector<Move>& wanted, const Part& piece, const Visit& visit) {
  if (wanted.empty()) return;
  const Range span{wanted.front().global, wanted.back().global + wanted.back().count};
  auto next = wanted.begin();
  for_each_run(piece, span, [&](i64 place, i64 global, i64 count) {
    next = std::partition_point(
        next, wanted.end(), [global](const Move& run) { return run.global + run.count <= global; });
    for (auto run = next; run != wanted.end() && run->global < global + count; ++run) {
      const i64 begin = std::max(run->global, global);
      const i64 end = std::min(run->global + run->count, global + count);
      visit(run->local + begin - run->global, begin, end - begin, place + begin - global);
    }
  });
}

/// Calls `act(file, begin, end)` on the bytes that moves from one array span.
template <class Act>
void for_each_hull(std::span<const Move> moves, std::size_t size, const Act& act) {
  std::map<const MappedFile*, std::vector<std::pair<const char*, const char*>>> hulls;
  constexpr std::ptrdiff_t kNear = 65536;
  for (const Move& move : moves) {
    auto& list = hulls[move.file];
    const char* end = move.source + move.count * size;
    const bool near = !list.empty() && move.source >= list.back().second &&
                      move.source - list.back().second <= kNear;
    if (near) list.back().second = end;
    if (!near) list.emplace_back(move.source, end);
  }
  for (const auto& [file, list] : hulls) {
    for (const auto& [begin, end] : list) act(*file, begin, end);
  }
}

void visit_moves(const std::vector<Move>& whole, std::size_t size, StagerPool& stagers,
                 const std::function<void(const Batch&, HostStager&)>& visit) {
  std::vector<Move> moves;
  std::vector<std::size_t> starts;
  i64 room = 0;
  for (Move move : whole) {
    while (move.count > 0) {
      if (room == 0) {
        starts.push_back(moves.size());
        room = kBatch;
      }
      const i64 count = std::min(room, move.count);
      moves.push_back(move);
      moves.back().count = count;
      move = {move.local + count,         move.global + count, move.count - count,
              move.source + count * size, move.file,           move.scales,
              move.place + count};
      room -= count;
    }
  }
  starts.push_back(moves.size());
  stagers.run(starts.size() - 1, [&](std::size_t job, HostStager& stager) {
    const std::span batch(&moves[starts[job]], starts[job + 1] - starts[job]);
    for_each_hull(batch, size, std::mem_fn(&MappedFile::fetch));
    const i64 first = batch.front().local;
    visit({first, batch.back().local + batch.back().count - first, batch}, stager);
    for_each_hull(batch, size, std::mem_fn(&MappedFile::drop));
  });
}

u64 fingerprint_moves(const std::vector<Move>& moves, const ElementType& type,
                      StagerPool& stagers) {
  std::atomic<u64> total = 0;
  visit_moves(moves, type.size(), stagers, [&](const Batch& batch, HostStager& /*stager*/) {
    u64 sum = 0;
    for (const Move& move : batch.moves) {
      sum += fingerprint_of(move.source, type, move.count, move.global);
    }
    total += sum;
  });
  return total;
}

/// Calls `visit` on consecutive ranges of a part, short enough that their runs take little memory,
/// also once they are cut at those of `pieces`.
template <class Visit>
void for_each_segment(const Part& part, std::span<const Piece> pieces, const Visit& visit) {
  constexpr i64 kMostRuns = i64{1} << 18;
  i64 shortest = std::min(shortest_run(part), i64{64});
  for (const Piece& piece : pieces) {
    const i64 run = shortest_run(piece.part);
    const bool many = piece.part.elements() / run > 1 + kMostRuns / std::ssize(pieces);
    if (many) shortest = std::min(shortest, run);
  }
  const i64 length = kMostRuns * shortest;
  for (i64 first = 0; first < part.elements(); first += length) {
    visit(first, flat_range_of(part, {first, std::min(first + length, part.elements())}));
  }
}

ByteRange scales_range(const Piece& piece, std::size_t slot) {
  const i64 groups = divide_up(piece.phase + piece.part.elements(), math::kGroup);
  return {piece.scales[slot].offset, groups * sizeof(u16)};
}

}  // namespace

bool overlap(const Part& a, const Part& b) {
  bool found = false;
  for_each_segment(a, {}, [&](i64 /*first*/, const Part& segment) {
    if (!found) intersect(runs_of(segment), b, [&](i64, i64, i64, i64) { found = true; });
  });
  return found;
}

void Archive::damaged(const Record& record, const std::string& array, const Piece& piece) const {
  throw CheckpointError(cat("'", volume_.path(manifest_.files[piece.file].name),
                            "' is damaged: the ", array, " of '", record.name,
                            "' does not match its fingerprint."));
}

void Archive::will_read(const StoredTensor& tensor, std::size_t slot, const Part& part) {
  if (!bytes_.needs_download()) return;
  // A request of its own takes longer than reading across a gap of this size.
  constexpr u64 kMostGap = u64{1} << 20;
  const u64 size = tensor.record.slots[slot].type.size();
  for_each_segment(part, tensor.pieces, [&](i64 /*first*/, const Part& segment) {
    const std::vector<Move> wanted = runs_of(segment);
    for (const Piece& piece : tensor.pieces) {
      ByteRange hull;
      intersect(wanted, piece.part, [&](i64 /*local*/, i64 /*global*/, i64 count, i64 place) {
        const u64 offset = piece.arrays[slot].offset + place * size;
        if (hull.bytes == 0 || offset > hull.offset + hull.bytes + kMostGap) {
          bytes_.want(piece.file, std::exchange(hull, {offset, 0}));
        }
        hull.bytes = offset + count * size - hull.offset;
      });
      bytes_.want(piece.file, hull);
      if (hull.bytes > 0 && tensor.record.slots[slot].coded()) {
        bytes_.want(piece.file, scales_range(piece, slot));
      }
    }
  });
}

void Archive::will_verify(const StoredTensor& tensor, std::size_t slot) {
  const Slot& stored = tensor.record.slots[slot];
  for (const Piece& piece : tensor.pieces) {
    bytes_.want(piece.file,
                {piece.arrays[slot].offset, piece.part.elements() * stored.type.size()});
    if (stored.coded()) bytes_.want(piece.file, scales_range(piece, slot));
  }
}

const u16* Archive::scales_of(const Record& record, std::size_t slot, const Piece& piece) {
  const ByteRange range = scales_range(piece, slot);
  const MappedRange mapped = bytes_.around(piece.file, range);
  const char* scales = mapped.data + (range.offset - mapped.begin);
  if (!sound_scales_.contains(scales)) {
    mapped.mapping->fetch(scales, scales + range.bytes);
    const auto groups = static_cast<i64>(range.bytes / sizeof(u16));
    if (fingerprint_of(scales, element_type(DType::bfloat16), groups, 0) !=
        piece.scales[slot].fingerprint) {
      damaged(record, record.slots[slot].scales_name(), piece);
    }
    sound_scales_.insert(scales);
  }
  return reinterpret_cast<const u16*>(scales);
}

std::vector<Move> Archive::moves_into(const StoredTensor& tensor, std::size_t slot,
                                      const Part& part) {
  const Record& record = tensor.record;
  const u64 size = record.slots[slot].type.size();
  const std::vector<Move> wanted = runs_of(part);
  std::vector<Move> moves;
  i64 found = 0;
  for (const Piece& piece : tensor.pieces) {
    MappedRange mapped;
    const u16* scales = nullptr;
    intersect(wanted, piece.part, [&](i64 local, i64 global, i64 count, i64 place) {
      const ByteRange range{piece.arrays[slot].offset + place * size, count * size};
      if (!mapped.holds(range)) mapped = bytes_.around(piece.file, range);
      if (scales == nullptr && record.slots[slot].coded()) scales = scales_of(record, slot, piece);
      found += count;
      if (found <= part.elements()) {
        moves.push_back({local, global, count, mapped.data + (range.offset - mapped.begin),
                         mapped.mapping, scales, piece.phase + place});
      }
    });
  }
  std::ranges::sort(moves, {}, &Move::local);
  i64 filled = 0;
  for (const Move& move : moves) filled += move.local == filled ? move.count : 0;
  require<CheckpointError>(filled == part.elements() && found == filled, "In '", volume_.folder(),
                           "', the pieces of '", record.name, "' overlap, or leave a gap.");
  return moves;
}

void Archive::read(const StoredTensor& tensor, std::size_t slot, const Part& part,
                   StagerPool& stagers,
                   const std::function<void(const Batch&, HostStager&)>& visit) {
  for_each_segment(part, tensor.pieces, [&](i64 first, const Part& segment) {
    auto moves = moves_into(tensor, slot, segment);
    for (Move& move : moves) move.local += first;
    visit_moves(moves, tensor.record.slots[slot].type.size(), stagers, visit);
  });
}

u64 Archive::fingerprint(const StoredTensor& tensor, std::size_t slot, const Part& part,
                         StagerPool& stagers) {
  u64 sum = 0;
  for_each_segment(part, tensor.pieces, [&](i64 /*first*/, const Part& segment) {
    sum += fingerprint_moves(moves_into(tensor, slot, segment), tensor.record.slots[slot].type,
                             stagers);
  });
  return sum;
}

void Archive::verify(const StoredTensor& tensor, std::size_t slot, StagerPool& stagers) {
  StoredTensor alone{.record = tensor.record};
  for (const Piece& piece : tensor.pieces) {
    alone.pieces = {piece};
    if (fingerprint(alone, slot, piece.part, stagers) != piece.arrays[slot].fingerprint) {
      damaged(tensor.record, tensor.record.slots[slot].name, piece);
    }
  }
}

void Archive::blame(const StoredTensor& tensor, std::size_t slot, StagerPool& stagers) {
  will_verify(tensor, slot);
  download();
  verify(tensor, slot, stagers);
  throw CheckpointError(
      cat("The ", tensor.record.slots[slot].name, " of '", tensor.record.name, "' in '",
          volume_.folder(), "' did not match its fingerprint at first, ",
          "and does now. The storage gives other bytes from one read to the next."));
}

}  // namespace halfstep::checkpoint
