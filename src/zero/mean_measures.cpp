#include "zero/mean_measures.h"

#include "comm/collectives.h"
#include "comm/wire.h"

namespace halfstep::zero {

void MeanMeasures::add(std::size_t parameter, const TensorChunk& chunk, const math::Totals& totals,
                       std::span<const math::Faults> by_position) {
  Measure& measure = measures_[parameter];
  if (chunk.first == shard_plan_.members[parameter].own.begin) {
    measure.totals = {};
    measure.elements = 0;
    const bool adds = chunk.tag != 0;
    if (!adds) measure.faults.clear();
  }
  // The norm's bits depend on where blocks start, so a chunk that starts inside one cannot count.
  if (chunk.first % math::kBlock == 0) measure.elements += chunk.count;
  math::add(measure.totals.sum, totals.sum);
  measure.totals.largest = larger(measure.totals.largest, totals.largest);
  for (int position = 0; position < std::ssize(by_position); ++position) {
    const math::Faults& found = by_position[position];
    if (found.nans + found.infs == 0) continue;
    measure.faults[position].nans += found.nans;
    measure.faults[position].infs += found.infs;
  }
}

const math::Totals* MeanMeasures::totals(std::size_t parameter) const {
  const Measure& measure = measures_[parameter];
  return measure.elements == shard_plan_.members[parameter].own.size() ? &measure.totals : nullptr;
}

void MeanMeasures::return_faults(const ShardGroup& shard_group,
                                 std::span<math::Faults> sent) const {
  std::vector<Writer> lists(shard_group.ranks->size());
  for (std::size_t place = 0; place < shard_group.parameters.size(); ++place) {
    for (const auto& [position, found] : measures_[shard_group.parameters[place]].faults) {
      for (const u64 number : {u64{place}, found.nans, found.infs}) {
        lists[shard_group.peer(position)].number(static_cast<i64>(number));
      }
    }
  }
  std::vector<std::string> out;
  out.reserve(lists.size());
  for (const Writer& list : lists) out.push_back(list.bytes());
  for (const std::string& list : exchange_texts(*shard_group.ranks, out)) {
    for (Reader reader(list); !reader.done();) {
      math::Faults& own = sent[shard_group.parameters.at(reader.number())];
      own.nans += reader.number();
      own.infs += reader.number();
    }
  }
}

}  // namespace halfstep::zero
