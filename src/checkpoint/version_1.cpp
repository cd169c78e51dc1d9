// Version 1 of the format, whose manifest lists every piece, and each rank's own tensors apart.
#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/fields.h"

namespace halfstep::checkpoint {
namespace {

/// A limit on the dimensions of all pieces together: each takes memory, however short its text.
constexpr std::size_t kMostPieceDims = std::size_t{1} << 23;

/// A tensor, or one rank's copy of it, with its pieces.
std::pair<Record, std::vector<Piece>> listed_tensor(const Field& field, const Manifest& manifest,
                                                    std::size_t& dims_left) {
  Record record = described_record(field);
  if (field.has("rank")) {
    record.first_rank = static_cast<int>(field["rank"].count(manifest.ranks - 1));
    field.expect(record.kind >= TensorKind::buffer, "a buffer, a state or an extra to have a rank");
  }
  std::vector<Piece> pieces;
  std::set<std::pair<std::size_t, i64>> seen;
  for (const Field& item : field["pieces"].items(kMostItems)) {
    if (record.shape.size() > dims_left)
      item.fail("brings all pieces' dimensions to more than 2^23");
    dims_left -= record.shape.size();
    if (record.rule.empty() && item.has("group")) {
      record.rule = manifest.groups[item["group"].count(std::ssize(manifest.groups) - 1)].rule;
    }
    Piece& piece = pieces.emplace_back(described_piece(item, record, manifest));
    piece.file = item["file"].count(std::ssize(manifest.files) - 1);
    piece.id = item["id"].count();
    piece.rank = record.first_rank.value_or(0);
    item.expect(seen.emplace(piece.file, piece.id).second, "the only one with its file and id");
    record.step = std::max(record.step, piece.step);
  }
  read_slots(field["slots"], manifest, record);
  const auto slots = field["slots"].items(kMostSlots);
  const math::RuleInfo* rule = math::find_rule(record.rule);
  for (std::size_t s = 0; s < slots.size(); ++s) {
    if (!record.first_rank) record.slots[s].fingerprint = slots[s]["fingerprint"].hex();
    if (s == 0) continue;
    slots[s].expect(rule != nullptr && s <= rule->state.size() &&
                        record.slots[s].name == rule->state[s - 1].name,
                    "the next of the rule's moments");
    record.slots[s].square = rule->is_square(s - 1);
  }
  return {std::move(record), std::move(pieces)};
}

}  // namespace

void read_version_1_tensors(const Field& tensors, Manifest& manifest) {
  std::size_t dims_left = kMostPieceDims;
  std::map<std::tuple<bool, std::string, bool>, std::size_t> places;
  std::set<std::pair<std::size_t, std::optional<int>>> copies;
  for (const Field& field : tensors.items(kMostItems)) {
    auto [record, pieces] = listed_tensor(field, manifest, dims_left);
    const auto [place, fresh] = places.emplace(record.key(), places.size());
    field.expect(copies.emplace(place->second, record.first_rank).second,
                 "the only one of its name");
    if (fresh) manifest.records.push_back(record);
    Record& kept = manifest.records[place->second];
    record.pieces = kept.pieces += std::ssize(pieces);
    if (record.first_rank < kept.first_rank) kept = record;
    for (Piece& piece : pieces) {
      piece.record = place->second;
      manifest.files[piece.file].pieces.push_back(std::move(piece));
    }
  }
}

}  // namespace halfstep::checkpoint
