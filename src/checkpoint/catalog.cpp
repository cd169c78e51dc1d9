#include "checkpoint/catalog.h"

#include <algorithm>
#include <map>

#include "checkpoint/archive.h"
#include "checkpoint/pieces.h"
#include "comm/collectives.h"
#include "layout/part_index.h"

namespace halfstep::checkpoint {
namespace {

using Histories = decltype(StoredTensor::histories);

void write_group(Writer& out, std::optional<std::size_t> group) {
  out.number(group ? static_cast<i64>(*group) + 1 : 0);
}

std::optional<std::size_t> read_group(Reader& in) {
  const i64 number = in.number();
  return number == 0 ? std::nullopt : std::optional<std::size_t>(number - 1);
}

void write_piece(Writer& out, const Piece& piece, const Record& record) {
  out.text(encode(piece.part));
  out.number(piece.step);
  write_group(out, piece.group);
  out.number(piece.phase);
  out.number(static_cast<i64>(piece.file));
  if (record.first_rank) {
    out.number(piece.rank);
    out.text(piece.type.name);
    out.text(piece.notes);
  }
  for (std::size_t s = 0; s < record.slots.size(); ++s) {
    for (const StoredArray& array : {piece.arrays[s], piece.scales[s]}) {
      out.number(static_cast<i64>(array.offset));
      out.number(static_cast<i64>(array.fingerprint));
    }
  }
}

Piece read_piece(Reader& in, const Record& record) {
  Piece piece{.part = decode_part(in.text()),
              .step = in.number(),
              .group = read_group(in),
              .phase = in.number(),
              .file = static_cast<std::size_t>(in.number())};
  if (record.first_rank) {
    piece.rank = static_cast<int>(in.number());
    piece.type = element_type(in.text()).value();
    piece.notes = in.text();
  }
  for (std::size_t s = 0; s < record.slots.size(); ++s) {
    for (auto* arrays : {&piece.arrays, &piece.scales}) {
      arrays->push_back({static_cast<u64>(in.number()), static_cast<u64>(in.number())});
    }
  }
  return piece;
}

/// The record as it is for the copy that `piece` is of.
Record own_record(Record record, const Piece& piece) {
  if (!record.first_rank) return record;
  record.first_rank = piece.rank;
  record.shape = piece.part.shape;
  record.type = record.slots[0].type = piece.type;
  record.notes = piece.notes;
  return record;
}

/// A copy is always sent whole, so that its pieces describe it.
void write_tensor(Writer& out, const StoredTensor& tensor, const std::vector<std::size_t>* chosen,
                  const Histories& histories) {
  out.number(static_cast<i64>(tensor.index));
  const std::size_t count = chosen == nullptr ? tensor.pieces.size() : chosen->size();
  out.number(static_cast<i64>(count));
  for (std::size_t i = 0; i < count; ++i) {
    write_piece(out, tensor.pieces[chosen == nullptr ? i : (*chosen)[i]], tensor.record);
  }
  for (const u64 fingerprint : tensor.fingerprints) out.number(static_cast<i64>(fingerprint));
  out.flag(tensor.one_history);
  out.number(std::ssize(histories));
  for (const auto& [step, group] : histories) {
    out.number(step);
    write_group(out, group);
  }
}

StoredTensor read_tensor(Reader& in, const Manifest& manifest) {
  StoredTensor tensor{static_cast<std::size_t>(in.number())};
  const Record& record = manifest.records.at(tensor.index);
  for (i64 count = in.number(); count > 0; --count) tensor.pieces.push_back(read_piece(in, record));
  tensor.record = tensor.pieces.empty() ? record : own_record(record, tensor.pieces[0]);
  tensor.fingerprints.resize(record.slots.size());
  for (u64& fingerprint : tensor.fingerprints) fingerprint = static_cast<u64>(in.number());
  tensor.one_history = in.flag();
  for (i64 count = in.number(); count > 0; --count) {
    const i64 step = in.number();
    tensor.histories.emplace(step, read_group(in));
  }
  return tensor;
}

/// Answers the questions about parts of one tensor that has elements.
class PieceFinder {
 public:
  explicit PieceFinder(const StoredTensor& tensor) : tensor_(tensor), index_(all_bounds(tensor)) {}

  void write(Writer& out, std::string_view part, std::string_view uncut) {
    const auto chosen = near(decode_part(part));
    write_tensor(out, tensor_, &chosen,
                 tensor_.one_history ? tensor_.histories : histories_of(uncut));
  }

 private:
  static std::vector<Ranges> all_bounds(const StoredTensor& tensor) {
    std::vector<Ranges> bounds;
    bounds.reserve(tensor.pieces.size());
    for (const Piece& piece : tensor.pieces) bounds.push_back(bounds_of(piece.part));
    return bounds;
  }

  [[nodiscard]] std::vector<std::size_t> near(const Part& part) const {
    return part.elements() == 0 ? std::vector<std::size_t>{} : index_.near(bounds_of(part));
  }

  // Layers that share a name may have taken different numbers of steps.
  const Histories& histories_of(std::string_view uncut) {
    const auto [known, fresh] = histories_.try_emplace(uncut);
    if (!fresh) return known->second;
    const Part part = decode_part(uncut);
    for (const std::size_t i : near(part)) {
      const Piece& piece = tensor_.pieces[i];
      const std::pair history{piece.step, piece.group};
      if (!known->second.contains(history) && overlap(piece.part, part))
        known->second.insert(history);
    }
    return known->second;
  }

  const StoredTensor& tensor_;
  PartIndex index_;
  std::map<std::string_view, Histories> histories_;
};

}  // namespace

Catalog::Catalog(Communicator& group, const Volume& volume)
    : group_(group), path_(volume.path(kManifestName)) {
  // Other ranks' hosts may have an earlier manifest in their caches.
  std::string text;
  raise_on_all_ranks(group, [&] { text = group.rank() == 0 ? read_manifest(volume) : ""; }, false);
  text = broadcast_text(group, text);
  raise_on_all_ranks(group, [&] { manifest_ = parse_manifest(text, path_); }, false);

  const auto ranks = static_cast<std::size_t>(group.size());
  std::vector<Writer> out(ranks);
  raise_on_all_ranks(group, [&] {
    const PieceReader reader(manifest_);
    for (std::size_t file = 0; file < manifest_.files.size(); ++file) {
      if (manifest_.files[file].rank % group.size() != group.rank()) continue;
      for (const Piece& piece : reader.read(volume, file)) {
        Writer encoded;
        write_piece(encoded, piece, manifest_.records[piece.record]);
        out[piece.record % ranks].number(static_cast<i64>(piece.record / ranks));
        out[piece.record % ranks].text(encoded.bytes());
      }
    }
    // A rank that has no header to read must still be at the right folder.
    if (group.rank() >= manifest_.ranks && !manifest_.files.empty()) {
      check_size(volume, manifest_.files[group.rank() % manifest_.files.size()]);
    }
  });
  pieces_.resize(manifest_.records.size() / ranks + 1);
  for (const std::string& message : exchange_texts(group, std::exchange(out, {}))) {
    for (Reader in(message); !in.done();) {
      std::string& pieces = pieces_.at(in.number());
      pieces += in.text();
    }
  }
}

void Catalog::check(const StoredTensor& tensor) const {
  const Record& record = tensor.record;
  const auto expect = [&](bool holds, const char* flaw) {
    require<CheckpointError>(holds, "In the checkpoint of '", path_, "', the pieces of '",
                             record.name, "' ", flaw, ".");
  };
  i64 left = record.elements();
  for (const Piece& piece : tensor.pieces) {
    expect(piece.part.shape == record.shape && (!record.first_rank || piece.type == record.type),
           "differ in shape or type");
    left -= piece.part.elements();
    if (left < 0) break;
  }
  expect(left == 0, "are not as large together as the tensor");
  for (std::size_t s = 0; s < record.slots.size(); ++s) {
    expect(record.slots[s].fingerprint.value_or(tensor.fingerprints[s]) == tensor.fingerprints[s],
           "do not match its fingerprint");
  }
}

std::vector<StoredTensor> Catalog::whole(std::size_t record) const {
  const Record& listed = manifest_.records.at(record);
  std::map<int, StoredTensor> copies;
  i64 count = 0;
  for (Reader in(pieces_.at(record / group_.size())); !in.done(); ++count) {
    Piece piece = read_piece(in, listed);
    StoredTensor& tensor = copies[piece.rank];
    if (tensor.pieces.empty()) {
      tensor = {record, own_record(listed, piece), {}, std::vector<u64>(listed.slots.size())};
    }
    for (std::size_t s = 0; s < listed.slots.size(); ++s) {
      tensor.fingerprints[s] += piece.arrays[s].fingerprint;
    }
    tensor.histories.emplace(piece.step, piece.group);
    tensor.one_history = tensor.histories.size() == 1;
    tensor.pieces.push_back(std::move(piece));
  }
  require<CheckpointError>(count == listed.pieces && (count > 0 || listed.slots.empty()), "'",
                           path_, "' lists ", listed.pieces, " pieces of '", listed.name,
                           "', and its files have ", count, ".");
  std::vector<StoredTensor> tensors;
  for (auto& [rank, tensor] : copies) check(tensors.emplace_back(std::move(tensor)));
  return tensors;
}

void Catalog::answer(const std::vector<std::string>& questions,
                     std::vector<Writer>& replies) const {
  struct Asked {
    int rank;
    i64 query;
    bool wants_all;
    std::string_view part;
    std::string_view uncut;
  };
  std::map<std::size_t, std::vector<Asked>> by_record;
  for (int rank = 0; rank < group_.size(); ++rank) {
    for (Reader in(questions[rank]); !in.done();) {
      auto& asked = by_record[in.number()];
      asked.push_back({rank, in.number(), in.flag(), in.text(), in.text()});
    }
  }
  for (const auto& [record, all] : by_record) {
    const auto copies = whole(record);
    const Record& first = copies.at(0).record;
    std::optional<PieceFinder> finder;
    if (!first.first_rank && first.elements() > 0) finder.emplace(copies[0]);
    for (const Asked& asked : all) {
      Writer& out = replies[asked.rank];
      out.number(asked.query);
      if (finder && !asked.wants_all) {
        finder->write(out, asked.part, asked.uncut);
        continue;
      }
      const auto rank_of = [](const StoredTensor& copy) { return copy.record.first_rank; };
      const auto own = std::ranges::lower_bound(copies, std::optional(asked.rank), {}, rank_of);
      const bool has_own =
          manifest_.ranks == group_.size() && own != copies.end() && rank_of(*own) == asked.rank;
      const StoredTensor& copy = has_own ? *own : copies[0];
      write_tensor(out, copy, nullptr, copy.histories);
    }
  }
}

std::vector<StoredTensor> Catalog::find(std::span<const Query> queries) {
  std::vector<Writer> questions(group_.size());
  for (i64 number = 0; const auto& [record, part, uncut] : queries) {
    Writer& out = questions[record % questions.size()];
    out.number(static_cast<i64>(record));
    out.number(number++);
    out.flag(!part);
    out.text(part ? encode(*part) : "");
    out.text(part ? encode(uncut) : "");
  }
  std::vector<StoredTensor> found(queries.size());
  for (const std::string& reply :
       ask_ranks(group_, questions, std::bind_front(&Catalog::answer, this))) {
    for (Reader in(reply); !in.done();) {
      StoredTensor& tensor = found.at(in.number());
      tensor = read_tensor(in, manifest_);
    }
  }
  return found;
}

std::vector<StoredTensor> Catalog::all_copies(const std::function<bool(const Record&)>& wanted) {
  Writer out;
  raise_on_all_ranks(
      group_,
      [&] {
        for (std::size_t r = group_.rank(); r < manifest_.records.size(); r += group_.size()) {
          if (!wanted(manifest_.records[r])) continue;
          for (const StoredTensor& copy : whole(r)) write_tensor(out, copy, nullptr, {});
        }
      },
      false);
  std::vector<StoredTensor> copies;
  for (const std::string& text : gather_texts(group_, out.bytes())) {
    for (Reader in(text); !in.done();) copies.push_back(read_tensor(in, manifest_));
  }
  return copies;
}

}  // namespace halfstep::checkpoint
