#include "checkpoint/archive.h"

#include <algorithm>
#include <atomic>

#include "comm/wire.h"
#include "core/paths.h"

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
void for_each_stretch(const Part& part, std::span<const StoredPiece> pieces, const Visit& visit) {
  constexpr i64 kMostRuns = i64{1} << 18;
  i64 shortest = std::min(shortest_run(part), i64{64});
  for (const StoredPiece& piece : pieces) {
    const i64 run = shortest_run(piece.part);
    const bool many = piece.part.elements() / run > 1 + kMostRuns / std::ssize(pieces);
    if (many) shortest = std::min(shortest, run);
  }
  const i64 length = kMostRuns * shortest;
  for (i64 first = 0; first < part.elements(); first += length) {
    visit(first, flat_range_of(part, {first, std::min(first + length, part.elements())}));
  }
}

}  // namespace

bool overlap(const Part& a, const Part& b) {
  bool found = false;
  for_each_stretch(a, {}, [&](i64 /*first*/, const Part& stretch) {
    if (!found) intersect(runs_of(stretch), b, [&](i64, i64, i64, i64) { found = true; });
  });
  return found;
}

Archive::Archive(const Path& folder) : folder_(local_path(folder)) {
  const std::string text = read_manifest(folder_);
  manifest_ = parse_manifest(text, folder_ / kManifestName);
  identity_ = hash_of(text);
}

std::string Archive::path_of(std::size_t file) const {
  return folder_ / manifest_.files[file].name;
}

void Archive::check_sizes() const {
  for (std::size_t file = 0; file < manifest_.files.size(); ++file) {
    const u64 bytes = open_to_read(path_of(file)).size();
    const u64 expected = manifest_.files[file].bytes;
    require<CheckpointError>(bytes == expected, "'", path_of(file), "' has ", bytes,
                             " bytes, and was saved with ", expected,
                             ". It is cut short, or from another save.");
  }
}

const Archive::OpenFile& Archive::open(std::size_t file) {
  if (const auto found = files_.find(file); found != files_.end()) return found->second;
  const Descriptor opened = open_to_read(path_of(file));
  const std::string header = read_header(opened);
  require<CheckpointError>(hash_of(header) == manifest_.files[file].header, "'", path_of(file),
                           "' is from another save, or its header is damaged.");
  OpenFile made{parse_header(header, opened.size(), path_of(file)), header.size(),
                std::make_unique<MappedFile>(opened)};
  return files_.emplace(file, std::move(made)).first->second;
}

const char* Archive::find_array(std::size_t file, const std::string& key, const ElementType& type,
                                i64 elements) {
  const OpenFile& opened = open(file);
  const auto found = opened.header.arrays.find(key);
  if (found == opened.header.arrays.end() || found->second.type != type ||
      found->second.elements() != elements) {
    throw CheckpointError(cat("'", path_of(file), "' lacks '", key, "', of ", elements,
                              " elements of ", type.name, "."));
  }
  return opened.mapped->data() + opened.start + found->second.offset;
}

const char* Archive::array_of(const Record& record, const Slot& slot, const StoredPiece& piece) {
  return find_array(piece.file, key_of(record.name, slot.name, piece.id), slot.type,
                    piece.part.elements());
}

const u16* Archive::scales_of(const Record& record, const Slot& slot, const StoredPiece& piece) {
  const std::string key = key_of(record.name, slot.scales_name(), piece.id);
  const ElementType type = element_type(DType::bfloat16);
  const i64 groups = divide_up(piece.phase + piece.part.elements(), math::kGroup);
  const char* scales = find_array(piece.file, key, type, groups);
  if (!sound_scales_.contains(scales)) {
    const std::string path = path_of(piece.file);
    require<CheckpointError>(fingerprint_of(scales, type, groups, 0) ==
                                 fingerprint_in(open(piece.file).header, key, path),
                             "'", path, "' is damaged: the ", slot.scales_name(), " of '",
                             record.name, "' do not match their fingerprint.");
    sound_scales_.insert(scales);
  }
  return reinterpret_cast<const u16*>(scales);
}

void Archive::check_arrays(const Record& record) {
  for (const Slot& slot : record.slots) {
    for (const StoredPiece& piece : record.pieces) array_of(record, slot, piece);
  }
}

std::vector<Move> Archive::moves_into(const Record& record, const Slot& slot, const Part& part) {
  const std::vector<Move> wanted = runs_of(part);
  std::vector<Move> moves;
  i64 found = 0;
  for (const StoredPiece& piece : record.pieces) {
    const char* array = nullptr;
    const MappedFile* file = nullptr;
    const u16* scales = nullptr;
    intersect(wanted, piece.part, [&](i64 local, i64 global, i64 count, i64 place) {
      if (array == nullptr) {
        array = array_of(record, slot, piece);
        file = open(piece.file).mapped.get();
        if (slot.coded()) scales = scales_of(record, slot, piece);
      }
      found += count;
      if (found <= part.elements()) {
        moves.push_back({local, global, count, array + place * slot.type.size(), file, scales,
                         piece.phase + place});
      }
    });
  }
  std::ranges::sort(moves, {}, &Move::local);
  i64 filled = 0;
  for (const Move& move : moves) filled += move.local == filled ? move.count : 0;
  require<CheckpointError>(filled == part.elements() && found == filled, "In '",
                           (folder_ / kManifestName).native(), "', the pieces of '", record.name,
                           "' overlap, or leave a gap.");
  return moves;
}

void Archive::read(const Record& record, const Slot& slot, const Part& part, StagerPool& stagers,
                   const std::function<void(const Batch&, HostStager&)>& visit) {
  for_each_stretch(part, record.pieces, [&](i64 first, const Part& stretch) {
    auto moves = moves_into(record, slot, stretch);
    for (Move& move : moves) move.local += first;
    visit_moves(moves, slot.type.size(), stagers, visit);
  });
}

u64 Archive::fingerprint(const Record& record, const Slot& slot, const Part& part,
                         StagerPool& stagers) {
  u64 sum = 0;
  for_each_stretch(part, record.pieces, [&](i64 /*first*/, const Part& stretch) {
    sum += fingerprint_moves(moves_into(record, slot, stretch), slot.type, stagers);
  });
  return sum;
}

u64 Archive::verify(const Record& record, const Slot& slot, const StoredPiece& piece,
                    StagerPool& stagers) {
  const char* array = array_of(record, slot, piece);
  const OpenFile& file = open(piece.file);
  u64 sum = 0;
  for_each_stretch(piece.part, {}, [&](i64 first, const Part& stretch) {
    auto moves = runs_of(stretch);
    for (Move& move : moves) {
      move.source = array + (first + move.local) * slot.type.size();
      move.file = file.mapped.get();
    }
    sum += fingerprint_moves(moves, slot.type, stagers);
  });
  const std::string path = path_of(piece.file);
  require<CheckpointError>(
      sum == fingerprint_in(file.header, key_of(record.name, slot.name, piece.id), path), "'", path,
      "' is damaged: the ", slot.name, " of '", record.name, "' does not match its fingerprint.");
  return sum;
}

void Archive::blame(const Record& record, const Slot& slot, StagerPool& stagers) {
  for (const StoredPiece& piece : record.pieces) verify(record, slot, piece, stagers);
  throw CheckpointError(cat("The ", slot.name, " of '", record.name, "' does not match its ",
                            "fingerprint in '", (folder_ / kManifestName).native(),
                            "', though its files are sound."));
}

}  // namespace halfstep::checkpoint
