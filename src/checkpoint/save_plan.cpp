#include "checkpoint/save_plan.h"

#include <algorithm>
#include <map>
#include <queue>
#include <set>

#include "checkpoint/shared_settings.h"
#include "comm/collectives.h"
#include "layout/directory.h"
#include "step/state_view.h"

namespace halfstep::checkpoint {
namespace {

constexpr i64 kSampleElements = 4096;

/// One rank's local part, as the rank in charge of its name receives it.
struct Offer {
  int rank;
  i64 local_part;
  const Record* record;  // As that rank sees the tensor, without its shape. Most ranks share one.
  Part part;
  i64 step;  // Negative without state.
  u64 sample;
};

void write_record(Writer& out, const Record& record) {
  out.text(record.name);
  out.number(static_cast<i64>(record.kind));
  out.number(record.first_rank.value_or(-1) + 1);
  out.number(std::ssize(record.shape));
  for (const i64 size : record.shape) out.number(size);
  out.text(record.type.name);
  out.flag(record.complex);
  out.number(std::ssize(record.aliases));
  for (const std::string& alias : record.aliases) out.text(alias);
  out.text(record.notes);
  out.text(record.rule);
  out.number(std::ssize(record.slots));
  for (const Slot& slot : record.slots) {
    out.text(slot.name);
    out.text(slot.type.name);
    out.flag(slot.square);
  }
  out.number(record.pieces);
  out.number(record.step);
}

Record read_record(Reader& in) {
  Record record{std::string(in.text()), static_cast<TensorKind>(in.number())};
  if (const i64 rank = in.number() - 1; rank >= 0) record.first_rank = static_cast<int>(rank);
  for (i64 count = in.number(); count > 0; --count) record.shape.push_back(in.number());
  record.type = element_type(in.text()).value();
  record.complex = in.flag();
  for (i64 count = in.number(); count > 0; --count) record.aliases.emplace_back(in.text());
  record.notes = in.text();
  record.rule = in.text();
  for (i64 count = in.number(); count > 0; --count) {
    record.slots.push_back({std::string(in.text()), element_type(in.text()).value(), in.flag()});
  }
  record.pieces = in.number();
  record.step = in.number();
  return record;
}

/// A fingerprint to compare replicas by. An optimizer that spans all ranks has checked its own.
u64 sample_of(const LocalPart& local_part, const Contents& contents, int ranks,
              HostStager& stager) {
  if (ranks == 1 || local_part.kind == TensorKind::extra) return 0;
  if (local_part.parameter && StateView(*contents.optimizer).ranks()->size() == ranks) return 0;
  const i64 all = local_part.part.elements();
  // The first elements tell large state apart, and reading all would take as long as saving it.
  const bool is_small = local_part.kind == TensorKind::buffer || !local_part.notes.empty();
  const i64 count = is_small ? all : std::min(all, kSampleElements);
  u64 sum = 0;
  for (i64 first = 0; first < count; first += kBatch) {
    const i64 length = std::min(kBatch, count - first);
    sum += fingerprint_of(stager.read(local_part.value, first, length, 0), local_part.type, length,
                          first);
  }
  return sum;
}

/// The tensor as this rank has it.
Record offered_record(const LocalPart& local_part, const Contents& contents,
                      const SaveOptions& options) {
  Record record{.name = local_part.name,
                .kind = local_part.kind,
                .first_rank = local_part.per_rank ? std::optional(0) : std::nullopt,
                .type = local_part.type,
                .complex = local_part.complex,
                .aliases = local_part.aliases,
                .notes = local_part.notes};
  if (options.frozen || !local_part.frozen) record.slots = {{kValue, record.type}};
  if (!local_part.parameter) return record;
  const Entry& entry = StateView(*contents.optimizer).entry(*local_part.parameter);
  record.rule = entry.rule->name;
  if (!entry.state) return record;
  record.slots = {{kMaster, entry.state->master ? element_type(DType::float32) : record.type}};
  for (std::size_t k = 0; options.moments && k < entry.state->moments.size(); ++k) {
    record.slots.push_back({entry.rule->state[k].name, element_type(entry.state->moments[k].dtype),
                            entry.rule->is_square(k)});
  }
  if (const auto& average = entry.state->average)
    record.slots.push_back({math::kAverage, element_type(average->dtype)});
  return record;
}

/// Plans the tensors whose names this rank is in charge of.
class Planner {
 public:
  Planner(const std::vector<std::string>& messages, std::vector<Writer>& replies)
      : replies_(replies) {
    std::map<Record::Key, std::map<i64, std::vector<Offer>>> tensors;
    std::map<std::string_view, Record> records;
    for (int rank = 0; rank < std::ssize(messages); ++rank) {
      for (Reader in(messages[rank]); !in.done();) {
        const auto [known, fresh] = records.try_emplace(in.text());
        if (Reader text(known->first); fresh) known->second = read_record(text);
        auto& offers = tensors[known->second.key()][in.number()];
        offers.push_back({rank, in.number(), &known->second, decode_part(in.text()), in.number(),
                          static_cast<u64>(in.number())});
      }
    }
    for (auto& [key, instances] : tensors) {
      std::size_t ordinal = 0;
      for (auto& [instance, offers] : instances) {
        add_tensor(instance_name(offers[0].record->name, ordinal++, instances.size()), offers);
      }
    }
  }

  [[nodiscard]] const std::string& records() const { return records_.bytes(); }

 private:
  using Replicas = std::vector<const Offer*>;

  /// The holders of each part that has elements, or else of the empty tensor.
  static std::vector<Replicas> parts_of(const std::string& name, std::span<Offer> offers) {
    std::vector<Part> parts(offers.size());
    std::ranges::transform(offers, parts.begin(), &Offer::part);
    const Part known = known_part(parts);
    const Part whole = whole_part(known.shape);
    const ElementType& type = offers[0].record->type;
    std::map<std::string, Replicas> by_part;
    for (Offer& offer : offers) {
      if (!offer.part.shape_known()) offer.part = with_product_of(offer.part, known);
      require(offer.part.shape == known.shape && offer.record->type == type, "'", name, "' is ",
              type.name, " ", known.shape, " on one rank, but ", offer.record->type.name, " ",
              offer.part.shape, " on rank ", offer.rank, ".", kHowToName);
      if (whole.elements() == 0) {
        offer.part = whole;
      } else if (offer.part.elements() == 0) {
        continue;
      }
      Replicas& replicas = by_part[encode(offer.part)];
      require(replicas.empty() || replicas.back()->rank != offer.rank, "Rank ", offer.rank,
              " has two tensors named '", name, "'. Give each a name of its own.");
      replicas.push_back(&offer);
    }
    parts.clear();
    std::vector<int> ranks;
    std::vector<Replicas> all;
    for (auto& [bytes, replicas] : by_part) {
      parts.push_back(replicas[0]->part);
      ranks.push_back(replicas[0]->rank);
      all.push_back(std::move(replicas));
    }
    check_cover(name, known.shape, parts, ranks);
    return all;
  }

  /// Whether the ranks' state is unsplit, and of different shapes, types or notes.
  static bool is_unlike_state(const std::vector<Offer>& offers) {
    const Offer& first = offers[0];
    const auto is_alike = [&](const Offer& offer) {
      return offer.part.shape == first.part.shape && offer.record->type == first.record->type &&
             offer.record->notes == first.record->notes;
    };
    const auto is_unsplit_state = [](const Offer& offer) {
      return offer.record->kind == TensorKind::state && offer.part.shape_known() &&
             offer.part == whole_part(offer.part.shape);
    };
    return !std::ranges::all_of(offers, is_alike) && std::ranges::all_of(offers, is_unsplit_state);
  }

  void add_tensor(const std::string& name, std::vector<Offer>& offers) {
    if (offers[0].record->first_rank || is_unlike_state(offers)) return add_copies(name, offers);
    auto parts = parts_of(name, offers);
    for (const Replicas& replicas : parts) {
      const Offer& first = *replicas[0];
      const auto odd = std::ranges::find_if(replicas, [&](const Offer* offer) {
        return offer->record->kind == first.record->kind && offer->sample != first.sample &&
               offer->record->slots.empty() == first.record->slots.empty();
      });
      if (odd == replicas.end()) continue;
      require(
          first.record->kind >= TensorKind::buffer && parts.size() == 1, "Ranks ", first.rank,
          " and ", (*odd)->rank, " both hold '", name, "', with different values, and a ",
          "checkpoint would keep one. If each rank trains a model of its own, give each a group.",
          kHowToName);
      std::erase_if(offers, [size = first.part.elements()](const Offer& offer) {
        return offer.part.elements() != size;
      });
      return add_copies(name, offers);
    }
    Record record = merged_record(name, parts);
    add_record(record, record.slots.empty() ? std::vector<Replicas>{} : parts);
  }

  /// Each rank stores its own.
  void add_copies(const std::string& name, std::span<Offer> offers) {
    std::vector<Replicas> parts;
    for (auto own = offers.begin(); own != offers.end();) {
      const auto end = std::ranges::upper_bound(own, offers.end(), own->rank, {}, &Offer::rank);
      std::ranges::move(parts_of(name, {own, end}), std::back_inserter(parts));
      own = end;
    }
    Record record = *offers[0].record;
    record.name = name;
    record.first_rank = offers[0].rank;
    record.shape = offers[0].part.shape;
    add_record(record, parts);
  }

  /// Adds the slots that one more holder has. A master takes the place of a plain value.
  static void add_slots(Record& record, const std::vector<Slot>& slots) {
    if (slots.empty()) return;
    if (record.slots.empty() || (record.slots[0].name == kValue && slots[0].name == kMaster) ||
        slots[0].type.size() > record.slots[0].type.size()) {
      record.slots.resize(std::max<std::size_t>(record.slots.size(), 1));
      record.slots[0] = slots[0];
    }
    for (const Slot& slot : std::span(slots).subspan(1)) {
      const auto known = record.slot_named(slot.name);
      require(!known || record.slots[*known].type == slot.type, "The parts of '", record.name,
              "' have moments of different formats, and a checkpoint gives it one.");
      if (!known) record.slots.push_back(slot);
    }
  }

  /// Also drops the replicas that are behind: a tied copy may be frozen, or in no optimizer.
  static Record merged_record(const std::string& name, std::vector<Replicas>& parts) {
    const Offer& first = *parts.at(0).at(0);
    Record record{.name = name,
                  .kind = first.record->kind,
                  .shape = first.part.shape,
                  .type = first.record->type,
                  .notes = first.record->notes};
    std::set<std::string> aliases;
    for (Replicas& replicas : parts) {
      const i64 step = std::ranges::max(replicas, {}, &Offer::step)->step;
      record.step = std::max(record.step, step);
      for (const Offer* offer : replicas) {
        const Record& own = *offer->record;
        record.kind = std::min(record.kind, own.kind);
        record.complex = record.complex || own.complex;
        aliases.insert(own.aliases.begin(), own.aliases.end());
        if (offer->step < step) continue;
        if (record.rule.empty()) record.rule = own.rule;
        require(own.rule.empty() || own.rule == record.rule, "'", name, "' has the rule ",
                record.rule, " on one rank, and ", own.rule, " on another.");
        add_slots(record, own.slots);
      }
      std::erase_if(replicas, [step](const Offer* offer) { return offer->step < step; });
    }
    record.aliases.assign(aliases.begin(), aliases.end());
    return record;
  }

  void add_record(Record& record, const std::vector<Replicas>& parts) {
    record.pieces = std::ssize(parts);
    write_record(records_, record);
    Writer described;
    write_record(described, record);
    for (const Replicas& replicas : parts) {
      Writer ranks;
      for (const Offer* offer : replicas) ranks.number(offer->rank);
      const u64 holders = hash_of(ranks.bytes());
      for (i64 ordinal = 0; const Offer* offer : replicas) {
        Writer& reply = replies_[offer->rank];
        reply.text(described.bytes());
        reply.number(offer->local_part);
        reply.text(encode(offer->part));
        reply.number(static_cast<i64>(holders));
        reply.number(std::ssize(replicas));
        reply.number(ordinal++);
      }
    }
  }

  std::vector<Writer>& replies_;
  Writer records_;
};

/// The parts that one set of ranks all hold, and this rank's place among those ranks.
struct SharedParts {
  std::vector<Assignment> parts;
  i64 holders = 1;
  i64 own = 0;

  /// Every holder deals the parts alike: the largest first, each to the one with least to write.
  void take_own(std::vector<Assignment>& taken) {
    const auto bytes_of = [](const Assignment& part) {
      return part.piece.part.elements() * part.record.slots[0].type.size() *
             part.record.slots.size();
    };
    if (holders > 1) {
      std::ranges::sort(parts, [&](const Assignment& a, const Assignment& b) {
        if (bytes_of(a) != bytes_of(b)) return bytes_of(a) > bytes_of(b);
        if (a.record.key() != b.record.key()) return a.record.key() < b.record.key();
        return encode(a.piece.part) < encode(b.piece.part);
      });
    }
    std::priority_queue<std::pair<u64, i64>, std::vector<std::pair<u64, i64>>, std::greater<>>
        loads;
    for (i64 holder = 0; holder < std::min(holders, std::ssize(parts)); ++holder)
      loads.emplace(0, holder);
    for (Assignment& part : parts) {
      const auto [load, holder] = loads.top();
      loads.pop();
      loads.emplace(load + bytes_of(part), holder);
      if (holder == own) taken.push_back(std::move(part));
    }
  }
};

}  // namespace

SavePlan plan_save(Communicator& group, const Contents& contents, const SaveOptions& options,
                   const std::vector<LocalPart>& local_parts, HostStager& stager) {
  SavePlan plan{{.ranks = group.size()}, {}};
  const auto groups = share_settings(group, contents.optimizer, options, plan.manifest);

  std::vector<Writer> offers(group.size());
  std::vector<Piece> pieces(local_parts.size());
  raise_on_all_ranks(group, [&] {
    for (i64 i = 0; i < std::ssize(local_parts); ++i) {
      const LocalPart& local_part = local_parts[i];
      require(!local_part.hand_back, "Only a load can hand back '", local_part.name, "'.");
      if (local_part.kind == TensorKind::extra && !local_part.per_rank && group.rank() != 0)
        continue;
      const Record record = offered_record(local_part, contents, options);
      const auto state = state_of(local_part, contents);
      Piece& piece = pieces[i] = {.id = i, .type = local_part.type, .notes = local_part.notes};
      if (state) {
        piece.step =
            static_cast<i64>(*static_cast<const double*>(stager.read(state->step, 0, 1, 0)));
        piece.phase = state->phase;
      }
      if (const auto parameter = local_part.parameter) {
        piece.group = groups.at(StateView(*contents.optimizer).entry(*parameter).group);
      }
      Writer described;
      write_record(described, record);
      Writer& out = offers[coordinator_of(record.name, offers.size())];
      out.text(described.bytes());
      out.number(local_part.instance);
      out.number(i);
      out.text(encode(local_part.part));
      out.number(state ? piece.step : -1);
      out.number(record.slots.empty()
                     ? 0
                     : static_cast<i64>(sample_of(local_part, contents, group.size(), stager)));
    }
  });

  std::string records;
  const auto answer = [&](const auto& messages, auto& replies) {
    records = Planner(messages, replies).records();
  };
  std::map<i64, SharedParts> by_holders;
  for (const std::string& reply : ask_ranks(group, offers, answer)) {
    for (Reader in(reply); !in.done();) {
      Reader described(in.text());
      Assignment part{read_record(described), std::move(pieces.at(in.number()))};
      part.piece.part = decode_part(in.text());
      SharedParts& shared = by_holders[in.number()];
      shared.holders = in.number();
      shared.own = in.number();
      shared.parts.push_back(std::move(part));
    }
  }
  for (auto& [holders, shared] : by_holders) shared.take_own(plan.assignments);
  std::ranges::sort(plan.assignments, {}, [](const Assignment& part) { return part.piece.id; });

  for (const std::string& text : texts_on_rank_0(group, std::move(records))) {
    for (Reader in(text); !in.done();) plan.manifest.records.push_back(read_record(in));
  }
  std::ranges::sort(plan.manifest.records, {}, &Record::key);
  return plan;
}

}  // namespace halfstep::checkpoint
