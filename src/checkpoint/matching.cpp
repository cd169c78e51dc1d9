// Each tensor's name has one rank in charge, which hears what all ranks want under that name.
#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/load_stages.h"
#include "comm/collectives.h"
#include "core/strides.h"

namespace halfstep::checkpoint {
namespace {

struct Want {
  int rank;
  i64 local_part;
  std::vector<std::string_view> aliases{};
  bool hand_back = false;
  bool has_state = false;
  ElementType type{};
  Part part{};
};

enum class Note : std::uint8_t { missing, unfit, claimed };

/// Whether the checkpoint has a complex tensor as pairs, as an optimizer saves it.
bool is_stored_as_pairs(const ElementType& type, std::vector<i64> shape, const Record& record) {
  shape.push_back(2);
  return type.name == "C64" && record.type.converts && shape == record.shape;
}

void view_as_pairs(LocalPart& local) {
  TensorView& view = local.value.view;
  if (view.strides.empty()) view.strides = dense_strides(view.shape, row_major(view.shape.size()));
  for (i64& stride : view.strides) stride *= 2;
  view.strides.push_back(1);
  view.shape.push_back(2);
  view.dtype = DType::float32;
  local.type = element_type(view.dtype);
  local.part.shape.push_back(2);
  local.part.indices.push_back({{0, 2}});
  if (auto& flat = local.part.flat) flat = Range{2 * flat->begin, 2 * flat->end};
  local.uncut = local.part;
}

class Matcher {
 public:
  Matcher(const Manifest& manifest, const std::vector<std::string>& messages,
          std::vector<Writer>& replies)
      : manifest_(manifest) {
    std::map<std::string_view, std::map<i64, std::vector<Want>>> wants;
    for (int rank = 0; rank < std::ssize(messages); ++rank) {
      for (Reader in(messages[rank]); !in.done();) {
        auto& instances = wants[in.text()];
        auto& all = instances[in.number()];
        Want& want = all.emplace_back(Want{rank, in.number()});
        for (i64 count = in.number(); count > 0; --count) want.aliases.push_back(in.text());
        want.hand_back = in.flag();
        want.has_state = in.flag();
        want.type = element_type(in.text()).value();
        want.part = decode_part(in.text());
      }
    }
    if (!wants.empty()) index_names();
    for (const auto& [name, instances] : wants) {
      for (std::size_t ordinal = 0; const auto& [instance, all] : instances) {
        const auto named = [&](std::string_view plain) {
          return instance_name(std::string(plain), ordinal, instances.size());
        };
        match_instance(name, all, named, replies);
        ++ordinal;
      }
    }
  }

  /// What rank 0 needs to list all that does not match.
  [[nodiscard]] std::string notes() const {
    Writer out;
    for (const auto& [note, text] : notes_) {
      out.number(static_cast<i64>(note));
      out.text(text);
    }
    return out.bytes();
  }

 private:
  using Named = std::function<std::string(std::string_view)>;

  void index_names() {
    for (std::size_t r = 0; r < manifest_.records.size(); ++r) {
      const Record& record = manifest_.records[r];
      if (record.kind == TensorKind::extra) continue;
      names_.emplace(record.name, r);
      for (const std::string& alias : record.aliases) aliases_.emplace(alias, r);
    }
  }

  /// A record's own name counts before its aliases.
  std::optional<std::size_t> find(std::string_view name, const Want& want, const Named& named) {
    std::vector<std::string> names{named(name)};
    for (const std::string_view alias : want.aliases) names.push_back(named(alias));
    std::optional<std::size_t> index;
    for (const auto* table : {&names_, &aliases_}) {
      for (const std::string& candidate : names) {
        const auto found = table->find(candidate);
        if (found == table->end() || (index && table == &aliases_)) continue;
        notes_.emplace(Note::claimed, manifest_.records[found->second].name);
        index = index.value_or(found->second);
      }
    }
    return index;
  }

  void match_instance(std::string_view name, const std::vector<Want>& wants, const Named& named,
                      std::vector<Writer>& replies) {
    // Ranks that do not know the tensor's shape get it from another, or else from the checkpoint.
    std::optional<Part> known;
    i64 end = 0;
    for (const Want& want : wants) {
      if (!known && want.part.shape_known()) known = want.part;
      if (want.part.flat) end = std::max(end, want.part.flat->end);
    }
    for (const Want& want : wants) {
      const auto index = find(name, want, named);
      // A weight that was left out, and has been trained since, is no longer what it was.
      if (!index || (want.has_state && manifest_.records[*index].slots.empty())) {
        notes_.emplace(Note::missing, cat("'", name, "'"));
        continue;
      }
      const Record& record = manifest_.records[*index];
      std::vector<i64> shape = want.part.shape;
      bool fits = shape == record.shape;
      if (!want.part.shape_known()) {
        shape = known ? known->shape : std::vector{end};
        fits = known ? shape == record.shape &&
                           want.part.flat.value().end <= Part{shape, known->indices, {}}.elements()
                     : end == record.elements();
      }
      fits = fits && (want.type == record.type || (want.type.converts && record.type.converts) ||
                      record.slots.empty());
      if (!fits && !want.hand_back && !is_stored_as_pairs(want.type, want.part.shape, record)) {
        notes_.emplace(Note::unfit, cat("'", name, "' (", record.type.name, " ", record.shape,
                                        " there, ", want.type.name, " ", shape, " here)"));
        continue;
      }
      if (record.slots.empty()) continue;
      Writer& reply = replies[want.rank];
      reply.number(want.local_part);
      reply.number(static_cast<i64>(*index));
      if (!want.part.shape_known()) reply.text(encode(known ? *known : whole_part(record.shape)));
    }
  }

  const Manifest& manifest_;
  std::map<std::string_view, std::size_t> names_;
  std::map<std::string_view, std::size_t> aliases_;
  std::set<std::pair<Note, std::string>> notes_;
};

std::string describe_mismatches(const Manifest& manifest, const std::vector<std::string>& messages,
                                bool has_model) {
  std::map<Note, std::set<std::string>> notes;
  for (const std::string& message : messages) {
    for (Reader in(message); !in.done();) {
      auto& texts = notes[static_cast<Note>(in.number())];
      texts.emplace(in.text());
    }
  }
  std::set<std::string> unexpected;
  for (const Record& record : manifest.records) {
    const bool counts = (record.kind == TensorKind::parameter && !record.slots.empty()) ||
                        (has_model && record.kind < TensorKind::state);
    if (counts && !notes[Note::claimed].contains(record.name)) {
      unexpected.insert(cat("'", record.name, "'"));
    }
  }
  std::string text;
  const auto add = [&text](const char* title, const std::set<std::string>& items) {
    for (const std::string& item : items) {
      text += cat(item == *items.begin() ? cat(text.empty() ? "" : " ", title, ": ") : ", ", item);
    }
    if (!items.empty()) text += '.';
  };
  add("Missing from the checkpoint", notes[Note::missing]);
  add("Only in the checkpoint", unexpected);
  add("Of another shape or type", notes[Note::unfit]);
  return text;
}

std::vector<Writer> wants_of(const std::vector<LocalPart>& local_parts, int ranks) {
  std::vector<Writer> wants(ranks);
  for (i64 i = 0; const LocalPart& local : local_parts) {
    Writer& out = wants[coordinator_of(local.name, wants.size())];
    out.text(local.name);
    out.number(local.instance);
    out.number(i++);
    out.number(std::ssize(local.aliases));
    for (const std::string& alias : local.aliases) out.text(alias);
    out.flag(local.hand_back);
    out.flag(local.has_state);
    out.text(local.type.name);
    out.text(encode(local.part));
  }
  return wants;
}

}  // namespace

Matches match(Communicator& group, Catalog& catalog, std::vector<LocalPart> local_parts,
              bool has_model) {
  const Manifest& manifest = catalog.manifest();
  std::string notes;
  const auto answer = [&](const auto& messages, auto& replies) {
    notes = Matcher(manifest, messages, replies).notes();
  };
  std::vector<std::optional<std::size_t>> records(local_parts.size());
  for (const std::string& reply : ask_ranks(group, wants_of(local_parts, group.size()), answer)) {
    for (Reader in(reply); !in.done();) {
      const i64 index = in.number();
      records.at(index) = in.number();
      LocalPart& local = local_parts[index];
      if (local.part.shape_known()) continue;
      const Part known = decode_part(in.text());
      local.part = with_product_of(local.part, known);
      local.uncut = with_product_of(local.uncut, known);
    }
  }
  has_model = std::ranges::max(gather_values<char>(group, has_model ? 1 : 0)) != 0;
  const auto all_notes = texts_on_rank_0(group, std::move(notes));
  Matches matches{
      {},
      broadcast_text(group,
                     group.rank() == 0 ? describe_mismatches(manifest, all_notes, has_model) : "")};

  std::vector<Query> queries;
  for (std::size_t i = 0; i < records.size(); ++i) {
    const auto record = records[i];
    if (!record) continue;
    LocalPart& local = matches.targets.emplace_back(Target{std::move(local_parts[i])}).local;
    if (is_stored_as_pairs(local.type, local.part.shape, manifest.records[*record]))
      view_as_pairs(local);
    queries.push_back(
        {*record, local.hand_back ? std::nullopt : std::optional(local.part), local.uncut});
  }
  auto found = catalog.find(queries);
  raise_on_all_ranks(group, [&] {
    for (std::size_t i = 0; i < found.size(); ++i) {
      auto& [local, stored] = matches.targets[i];
      stored = std::move(found[i]);
      const Record& own = stored.record;
      if (local.hand_back) local.part = whole_part(own.shape);
      require<CheckpointError>(
          local.hand_back ||
              (own.shape == local.part.shape && own.type == manifest.records[stored.index].type),
          "This rank saved '", own.name, "' as ", own.type.name, " ", own.shape, ", and has it as ",
          local.type.name, " ", local.part.shape, ".");
    }
  });
  return matches;
}

}  // namespace halfstep::checkpoint
