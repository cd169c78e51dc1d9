#include <algorithm>
#include <set>

#include "checkpoint/load_stages.h"
#include "comm/collectives.h"
#include "comm/wire.h"

namespace halfstep::checkpoint {
namespace {

/// Lists the records and slots whose fingerprints do not add up, and whether that means damage. It
/// does not if the ranks load only part of a tensor.
std::string doubts_about(const Manifest& manifest, const std::vector<std::string>& messages) {
  std::map<std::pair<i64, i64>, std::map<std::string_view, std::set<u64>>> heard;
  for (const std::string& message : messages) {
    for (Reader in(message); !in.done();) {
      const std::pair key{in.number(), in.number()};
      const std::string_view part = in.text();
      heard[key][part].insert(static_cast<u64>(in.number()));
    }
  }
  Writer doubts;
  for (const auto& [key, by_part] : heard) {
    const Record& record = manifest.records[key.first];
    std::vector<Part> parts;
    u64 sum = 0;
    bool replicas_agree = true;
    for (const auto& [part, fingerprints] : by_part) {
      parts.push_back(decode_part(part));
      sum += *fingerprints.begin();
      replicas_agree = replicas_agree && fingerprints.size() == 1;
    }
    if (replicas_agree && sum == record.slots[key.second].fingerprint) continue;
    doubts.number(key.first);
    doubts.number(key.second);
    doubts.number(find_miscovered(record.shape, parts) ? 0 : 1);
  }
  return doubts.bytes();
}

}  // namespace

void prove(Communicator& group, Archive& archive, std::span<const Target> targets, bool moments,
           StagerPool& stagers) {
  const Manifest& manifest = archive.manifest();
  Writer own;
  raise_on_all_ranks(group, [&] {
    for (const auto& [local_part, record, part, uncut] : targets) {
      const std::size_t slots = moments && local_part->parameter ? record->slots.size() : 1;
      for (std::size_t s = 0; s < slots && part.elements() > 0; ++s) {
        own.number(record - manifest.records.data());
        own.number(static_cast<i64>(s));
        own.text(encode(part));
        own.number(static_cast<i64>(archive.fingerprint(*record, record->slots[s], part, stagers)));
      }
    }
  });
  const std::string doubts = ask_rank_0(group, own.bytes(), [&](const auto& messages) {
    return std::vector(messages.size(), doubts_about(manifest, messages));
  });
  raise_on_all_ranks(
      group,
      [&] {
        for (Reader in(doubts); !in.done();) {
          const Record& record = manifest.records[in.number()];
          const Slot& slot = record.slots[in.number()];
          const bool damaged = in.number() != 0;
          if (std::ranges::count(targets, &record, &Target::record) == 0) continue;
          if (damaged) archive.blame(record, slot, stagers);
          for (const StoredPiece& piece : record.pieces)
            archive.verify(record, slot, piece, stagers);
        }
      },
      false);
}

}  // namespace halfstep::checkpoint
