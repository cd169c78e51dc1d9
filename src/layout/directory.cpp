#include "layout/directory.h"

#include <algorithm>
#include <map>

#include "core/text.h"

namespace halfstep {
namespace {

/// The holders of one instance of a name, by the bytes of their parts.
struct Instance {
  std::map<std::string_view, Replicas> counted;
  std::map<std::string_view, Replicas> duplicates;
  std::string_view traits;
  int traits_rank = -1;
};

void assign_owners(Instance& instance, std::vector<Holder>& holders, Listing& listing) {
  std::vector<Part> given;
  given.reserve(instance.counted.size());
  for (const auto& [bytes, replicas] : instance.counted) given.push_back(decode_part(bytes));
  if (given.empty()) return;
  const Part known = known_part(given);

  std::map<std::string, Replicas> merged;
  int shape_rank = 0;
  auto next = given.begin();
  for (const auto& [bytes, replicas] : instance.counted) {
    const Part& sent = *next++;
    const Part part = sent.shape_known() ? sent : with_product_of(sent, known);
    const int rank = holders[replicas[0]].rank;
    if (part == known) shape_rank = rank;
    require(part.shape == known.shape, "'", listing.name, "' has the global shape ", known.shape,
            " on rank ", shape_rank, " but ", part.shape, " on rank ", rank, ".", kHowToName);
    require(!part.flat || part.flat->end <= Part{part.shape, part.indices, {}}.elements(),
            "The flat range of '", listing.name, "' on rank ", rank, " ends past its shape ",
            part.shape, ".");
    if (part.elements() == 0) continue;
    Replicas& all = merged[encode(part)];
    all.insert(all.end(), replicas.begin(), replicas.end());
  }

  std::vector<Part> parts;
  std::vector<int> ranks;
  for (auto& [bytes, replicas] : merged) {
    parts.push_back(decode_part(bytes));
    ranks.push_back(holders[replicas[0]].rank);
    // Pick the owner by name, so that ownership spreads over the replicas.
    holders[replicas[hash_of(listing.name) / 7 % replicas.size()]].owner = true;
    if (const auto more = instance.duplicates.find(bytes); more != instance.duplicates.end()) {
      replicas.insert(replicas.end(), more->second.begin(), more->second.end());
      instance.duplicates.erase(more);
    }
    std::ranges::sort(replicas);
    listing.parts.push_back(std::move(replicas));
  }
  check_cover(listing.name, known.shape, parts, ranks);
}

}  // namespace

Part known_part(const std::vector<Part>& parts) {
  i64 end = 0;
  for (const Part& part : parts) {
    if (part.shape_known()) return part;
    end = std::max(end, part.flat.value().end);
  }
  return {{end}, {Ranges{{0, end}}}, std::nullopt};
}

void check_cover(const std::string& name, const std::vector<i64>& shape,
                 const std::vector<Part>& parts, const std::vector<int>& ranks) {
  const auto flaw = find_miscovered(shape, parts);
  if (!flaw) return;
  require(!flaw->parts.empty(), "The parts of '", name, "' leave a gap: no rank holds element ",
          flaw->index, " of its global shape ", shape,
          ". Check the offsets, and that the parallel group has all ranks that hold a part.");
  throw ArgumentError(cat("The parts of '", name, "' overlap without being equal: ranks ",
                          ranks[flaw->parts.at(0)], " and ", ranks[flaw->parts.at(1)],
                          " both hold element ", flaw->index, " of its global shape ", shape,
                          ". Check the offsets.", kHowToName));
}

void write_entry(Writer& writer, const Placement& placement, const Part& part,
                 std::string_view traits) {
  writer.text(placement.name);
  writer.number(placement.instance);
  writer.number(placement.duplicate ? 1 : 0);
  writer.text(encode(part));
  writer.text(traits);
}

Directory read_directory(const std::vector<std::string>& messages) {
  struct Named {
    std::vector<std::size_t> holders;
    std::map<i64, Instance> instances;
  };
  Directory directory;
  std::map<std::string_view, Named> names;
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    const std::size_t before = directory.holders.size();
    for (Reader reader(messages[rank]); !reader.done();) {
      const std::string_view name = reader.text();
      Named& named = names[name];
      Instance& instance = named.instances[reader.number()];
      const Holder holder{rank, false, reader.number() != 0};
      const std::size_t index = directory.holders.size();
      (holder.duplicate ? instance.duplicates : instance.counted)[reader.text()].push_back(index);
      named.holders.push_back(index);
      directory.holders.push_back(holder);

      const std::string_view traits = reader.text();
      if (instance.traits_rank < 0) {
        instance.traits = traits;
        instance.traits_rank = rank;
      }
      require(traits == instance.traits, "'", name, "' has ", instance.traits, " on rank ",
              instance.traits_rank, " but ", traits, " on rank ", rank, ".", kHowToName);
    }
    directory.holders_by_rank.push_back(directory.holders.size() - before);
  }
  for (auto& [name, named] : names) {
    Listing listing{std::string(name), std::move(named.holders), {}};
    for (auto& [number, instance] : named.instances) {
      assign_owners(instance, directory.holders, listing);
      // Copies of a tensor that goes by another name have no owner here, but must still agree.
      for (auto& [bytes, replicas] : instance.duplicates) {
        if (decode_part(bytes).elements() > 0) listing.parts.push_back(std::move(replicas));
      }
    }
    directory.listings.push_back(std::move(listing));
  }
  return directory;
}

}  // namespace halfstep
