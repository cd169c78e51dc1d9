#include "checkpoint/pieces.h"

#include <charconv>
#include <cstring>

#include "checkpoint/fields.h"
#include "comm/wire.h"
#include "math/low_precision.h"

namespace halfstep::checkpoint {
namespace {

Range range_of(const Field& field) {
  const auto [begin, end] = field.pair();
  return {begin.count(), end.count()};
}

/// Each array's fingerprint. Version 1 gives them in the metadata.
std::map<std::string_view, u64> fingerprints_of(const Header& header, std::string_view stored,
                                                bool in_metadata, const std::string& path) {
  std::map<std::string_view, u64> found;
  for (const auto& [key, array] : header.arrays) {
    std::optional<u64> value;
    if (in_metadata) {
      const auto note = header.metadata.find(key);
      if (note != header.metadata.end()) value = from_hex(note->second);
    } else if (key == kFingerprints) {
      continue;
    } else if (stored.size() >= sizeof(u64)) {
      std::memcpy(&value.emplace(), stored.data(), sizeof(u64));
      stored.remove_prefix(sizeof(u64));
    }
    require<CheckpointError>(value.has_value(), "'", path, "' has no fingerprint of '", key, "'.");
    found.emplace_hint(found.end(), key, value.value_or(0));
  }
  return found;
}

}  // namespace

std::string key_of(std::string_view tensor, std::string_view slot, i64 id) {
  return cat(tensor, ":", slot, ":", id);
}

std::pair<std::string, std::string> describe(const Record& record, const Piece& piece) {
  Json json = Json::object();
  const Part& part = piece.part;
  if (record.kind == TensorKind::extra) json["extra"] = true;
  if (record.first_rank) json["own"] = {{"shape", part.shape}, {"dtype", piece.type.name}};
  if (record.first_rank && !piece.notes.empty()) json["own"]["notes"] = piece.notes;
  if (piece.step > 0) json["step"] = piece.step;
  if (piece.phase > 0) json["phase"] = piece.phase;
  if (piece.group) json["group"] = *piece.group;
  if (part.flat) json["flat"] = {part.flat->begin, part.flat->end};
  if (part.indices != whole_part(part.shape).indices) {
    for (const Ranges& ranges : part.indices) {
      Json list = Json::array();
      for (const Range& range : ranges) list.push_back({range.begin, range.end});
      json["indices"].push_back(list);
    }
  }
  return {cat(record.name, ":", piece.id), print_json(json)};
}

Piece described_piece(const Field& field, const Record& record, const Manifest& manifest) {
  Placement placement{.name = record.name, .global_shape = record.shape};
  if (field.has("flat")) placement.flat = range_of(field["flat"]);
  if (field.has("indices")) {
    for (const Field& list : field["indices"].items(kMostDims)) {
      Ranges& ranges = placement.indices.emplace_back();
      for (const Field& range : list.items(kMostItems)) ranges.push_back(range_of(range));
    }
  }
  Piece piece{.part = part_of(placement), .type = record.type};
  field.expect(piece.part.elements() > 0 || record.elements() == 0, "of at least one element");
  if (field.has("step")) piece.step = field["step"].count();
  if (field.has("phase")) piece.phase = field["phase"].count(math::kGroup - 1);
  if (field.has("group")) {
    piece.group = field["group"].count(std::ssize(manifest.groups) - 1);
    field["group"].expect(manifest.groups[*piece.group].rule == record.rule,
                          "of the tensor's rule");
  }
  return piece;
}

void check_size(const Volume& volume, const StoredFile& file) {
  const auto bytes = volume.size(file.name);
  require<CheckpointError>(bytes.has_value(), "Cannot open '", volume.path(file.name),
                           "': No such file. The manifest names it, so it was lost, or this rank ",
                           "sees another folder than rank 0.");
  require<CheckpointError>(bytes == file.bytes, "'", volume.path(file.name), "' has ",
                           bytes.value_or(0), " bytes, and was saved with ", file.bytes,
                           ". It is cut short, or from another save.");
}

PieceReader::PieceReader(const Manifest& manifest) : manifest_(manifest) {
  for (const Record& record : manifest.records) records_.emplace(record.key(), records_.size());
}

std::vector<Piece> PieceReader::read(const Volume& volume, std::size_t file) const {
  const StoredFile& stored = manifest_.files[file];
  const std::string path = volume.path(stored.name);
  check_size(volume, stored);
  const std::string text = read_header(volume, stored.name, stored.bytes);
  require<CheckpointError>(hash_of(text) == stored.header, "'", path,
                           "' is from another save, or its header is damaged.");
  const Header header = parse_header(text, stored.bytes, path);
  std::string fingerprints;
  if (const auto last = header.arrays.find(kFingerprints); last != header.arrays.end()) {
    const u64 bytes = std::min<u64>(last->second.bytes(), (header.arrays.size() - 1) * sizeof(u64));
    if (bytes > 0)
      fingerprints = volume.read_range(stored.name, {text.size() + last->second.offset, bytes});
  }
  return parse(file, header, text.size(), fingerprints, path);
}

std::vector<Piece> PieceReader::described(std::size_t file, const Header& header,
                                          const std::string& path) const {
  std::vector<Piece> pieces;
  for (const auto& [key, text] : header.metadata) {
    const std::size_t colon = key.rfind(':');
    if (colon == std::string::npos) continue;
    const std::string where = cat(path, "', piece '", shortened(key));
    const Json json = parse_json(text, where);
    const Field field(json, where);
    i64 id = -1;
    std::from_chars(&key[colon + 1], key.data() + key.size(), id);
    const auto found = records_.find(
        {field.flag("extra"), std::string_view(key).substr(0, colon), field.has("own")});
    require<CheckpointError>(found != records_.end() && key.substr(colon + 1) == cat(id), "In '",
                             where, "' is of no tensor that the manifest lists.");
    const Record* record = &manifest_.records[found->second];
    Record own;
    if (record->first_rank) {
      own = {.name = record->name,
             .shape = shape_of(field["own"]["shape"]),
             .type = type_of(field["own"]["dtype"])};
      if (field["own"].has("notes")) own.notes = field["own"]["notes"].text();
      record = &own;
    }
    try {
      pieces.push_back(described_piece(field, *record, manifest_));
    } catch (const ArgumentError& error) {
      throw CheckpointError(cat("In '", where, "': ", error.what()));
    }
    Piece& piece = pieces.back();
    piece.record = found->second;
    piece.id = id;
    piece.rank = record == &own ? manifest_.files[file].rank : 0;
    piece.notes = std::move(own.notes);
    piece.file = file;
  }
  return pieces;
}

std::vector<Piece> PieceReader::parse(std::size_t file, const Header& header, u64 start,
                                      std::string_view fingerprints,
                                      const std::string& path) const {
  const bool is_version_1 = manifest_.format_version == 1;
  auto pieces = is_version_1 ? manifest_.files[file].pieces : described(file, header, path);
  auto unused = fingerprints_of(header, fingerprints, is_version_1, path);
  for (Piece& piece : pieces) {
    const Record& record = manifest_.records[piece.record];
    // No two pieces get the same array, so that no reader's work exceeds the files' size.
    const auto take = [&](std::string_view slot, const ElementType& type, i64 elements) {
      const std::string key = key_of(record.name, slot, piece.id);
      const auto fingerprint = unused.extract(key);
      const Array* array = fingerprint ? &header.arrays.at(key) : nullptr;
      if (array == nullptr || array->type != type || array->elements() != elements) {
        throw CheckpointError(
            cat("'", path, "' lacks '", key, "', of ", elements, " elements of ", type.name, "."));
      }
      return StoredArray{start + array->offset, fingerprint.mapped()};
    };
    require<CheckpointError>(!record.slots.empty(), "'", path, "' has a piece of '", record.name,
                             "', which the manifest says was left out.");
    const i64 elements = piece.part.elements();
    for (const Slot& slot : record.slots) {
      piece.arrays.push_back(take(slot.name, record.first_rank ? piece.type : slot.type, elements));
      piece.scales.push_back(slot.coded() ? take(slot.scales_name(), element_type(DType::bfloat16),
                                                 divide_up(piece.phase + elements, math::kGroup))
                                          : StoredArray{});
    }
  }
  return pieces;
}

}  // namespace halfstep::checkpoint
