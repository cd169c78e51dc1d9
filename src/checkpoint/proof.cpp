#include <map>
#include <set>

#include "checkpoint/load_stages.h"
#include "comm/collectives.h"

namespace halfstep::checkpoint {
namespace {

/// Tells each rank which of its parts' fingerprints do not add up, with the other ranks', to the
/// tensor's. Either a file is damaged, or the ranks load only part of the tensor.
void find_doubts(const std::vector<std::string>& messages, std::vector<Writer>& replies) {
  struct Sum {
    u64 expected = 0;
    std::map<std::string_view, std::set<u64>> by_part;
    std::vector<std::pair<std::size_t, i64>> askers;
  };
  std::map<std::pair<i64, i64>, Sum> sums;
  for (std::size_t rank = 0; rank < messages.size(); ++rank) {
    for (Reader in(messages[rank]); !in.done();) {
      Sum& sum = sums[{in.number(), in.number()}];
      sum.expected = static_cast<u64>(in.number());
      auto& fingerprints = sum.by_part[in.text()];
      fingerprints.insert(static_cast<u64>(in.number()));
      sum.askers.emplace_back(rank, in.number());
    }
  }
  for (const auto& [key, sum] : sums) {
    u64 total = 0;
    bool replicas_agree = true;
    for (const auto& [part, fingerprints] : sum.by_part) {
      total += *fingerprints.begin();
      replicas_agree = replicas_agree && fingerprints.size() == 1;
    }
    if (replicas_agree && total == sum.expected) continue;
    for (const auto& [rank, target] : sum.askers) {
      if (target < 0) continue;
      replies[rank].number(target);
      replies[rank].number(key.second);
    }
  }
}

}  // namespace

void prove(Communicator& group, Archive& archive, std::span<const Target> targets, bool moments,
           StagerPool& stagers) {
  std::vector<Writer> questions(group.size());
  std::vector<std::pair<i64, i64>> doubts;
  raise_on_all_ranks(group, [&] {
    for (const Target& target : targets) {
      for (std::size_t s = 0; s < target.slots(moments); ++s)
        archive.will_read(target.stored, s, target.local.part);
    }
    archive.download();
    for (i64 t = 0; t < std::ssize(targets); ++t) {
      const auto& [local, stored] = targets[t];
      for (std::size_t s = 0; s < targets[t].slots(moments) && local.part.elements() > 0; ++s) {
        const u64 fingerprint = archive.fingerprint(stored, s, local.part, stagers);
        i64 elements = 0;
        u64 of_pieces = 0;
        for (const Piece& piece : stored.pieces) {
          elements += piece.part.elements();
          of_pieces += piece.arrays[s].fingerprint;
        }
        // A part that is made of whole pieces needs no other rank's, though theirs may need it.
        const bool is_proven = elements == local.part.elements();
        if (is_proven && fingerprint != of_pieces) archive.blame(stored, s, stagers);
        if (stored.record.first_rank) {
          if (!is_proven) doubts.emplace_back(t, s);
          continue;
        }
        Writer& out = questions[stored.index % questions.size()];
        out.number(static_cast<i64>(stored.index));
        out.number(static_cast<i64>(s));
        out.number(static_cast<i64>(stored.fingerprints[s]));
        out.text(encode(local.part));
        out.number(static_cast<i64>(fingerprint));
        out.number(is_proven ? -1 : t);
      }
    }
  });
  for (const std::string& reply : ask_ranks(group, questions, find_doubts)) {
    for (Reader in(reply); !in.done();)
      doubts.push_back(
          {in.number(), in.number()});  // NOLINT(modernize-use-emplace): braces fix the order.
  }
  raise_on_all_ranks(
      group,
      [&] {
        for (const auto& [target, slot] : doubts) archive.will_verify(targets[target].stored, slot);
        archive.download();
        for (const auto& [target, slot] : doubts)
          archive.verify(targets[target].stored, slot, stagers);
      },
      false);
}

}  // namespace halfstep::checkpoint
