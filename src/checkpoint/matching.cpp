#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/load_stages.h"
#include "comm/collectives.h"
#include "comm/wire.h"

namespace halfstep::checkpoint {
namespace {

struct Want {
  std::vector<std::string> names;  // The tensor's own name, then its aliases.
  i64 instance;
  ElementType type;
  Part part;
};

/// The shape of one tensor, pieced together from all ranks' parts for ranks that do not know it.
struct Instance {
  std::optional<Part> known;
  i64 end = 0;  // The end of the last flat range.
};

std::string wants_of(const std::vector<LocalPart>& local_parts, bool has_model) {
  Writer out;
  out.number(has_model ? 1 : 0);
  for (const LocalPart& local_part : local_parts) {
    out.number(std::ssize(local_part.aliases) + 1);
    out.text(local_part.name);
    for (const std::string& alias : local_part.aliases) out.text(alias);
    out.number(local_part.instance);
    out.text(local_part.type.name);
    out.text(encode(local_part.part));
  }
  return out.bytes();
}

class Matcher {
 public:
  Matcher(const Manifest& manifest, const std::vector<std::string>& messages)
      : manifest_(manifest), wants_(messages.size()) {
    for (std::size_t rank = 0; rank < messages.size(); ++rank) hear(Reader(messages[rank]), rank);
    for (std::size_t r = 0; r < manifest.records.size(); ++r) {
      const Record& record = manifest.records[r];
      if (record.kind != TensorKind::extra) copies_[record.name][record.rank] = r;
    }
    for (const Record& record : manifest.records) {
      if (record.kind == TensorKind::extra) continue;
      for (const std::string& alias : record.aliases) aliases_.emplace(alias, record.name);
    }
  }

  std::vector<std::string> replies() {
    std::vector<Writer> found(wants_.size());
    for (std::size_t rank = 0; rank < wants_.size(); ++rank) {
      for (const Want& want : wants_[rank]) {
        const i64 index = find(want, static_cast<int>(rank));
        found[rank].number(index);
        if (index < 0 || want.part.shape_known()) continue;
        const Instance& instance = instances_[want.names[0]][want.instance];
        found[rank].text(
            encode(instance.known.value_or(whole_part(manifest_.records[index].shape))));
      }
    }
    Writer unmatched;
    unmatched.text(describe());
    std::vector<std::string> texts;
    texts.reserve(found.size());
    for (const Writer& records : found) texts.push_back(unmatched.bytes() + records.bytes());
    return texts;
  }

 private:
  void hear(Reader in, std::size_t rank) {
    if (in.number() != 0) has_model_ = true;
    while (!in.done()) {
      Want& want = wants_[rank].emplace_back();
      for (i64 count = in.number(); count > 0; --count) want.names.emplace_back(in.text());
      want.instance = in.number();
      want.type = element_type(in.text()).value();
      want.part = decode_part(in.text());
      Instance& instance = instances_[want.names[0]][want.instance];
      if (!instance.known && want.part.shape_known()) instance.known = want.part;
      if (want.part.flat) instance.end = std::max(instance.end, want.part.flat->end);
    }
  }

  /// The index of the matching record, or -1.
  i64 find(const Want& want, int rank) {
    const auto& instances = instances_[want.names[0]];
    const auto ordinal = std::distance(instances.begin(), instances.find(want.instance));
    std::vector<std::string> names;
    names.reserve(want.names.size());
    for (const std::string& name : want.names) {
      names.push_back(instance_name(name, ordinal, instances.size()));
    }
    auto copies = copies_.end();
    for (const std::string& name : names) {
      claimed_.insert(name);
      if (copies == copies_.end()) copies = copies_.find(name);
    }
    for (const std::string& name : names) {
      const auto alias = aliases_.find(name);
      if (copies == copies_.end() && alias != aliases_.end()) copies = copies_.find(alias->second);
    }
    if (copies == copies_.end()) {
      missing_.insert(cat("'", names[0], "'"));
      return -1;
    }
    claimed_.emplace(copies->first);
    // With the same rank count, each rank gets its own copy of a buffer; else the lowest rank's.
    const auto own = copies->second.find(rank);
    const bool same_ranks = manifest_.ranks == std::ssize(wants_) && own != copies->second.end();
    const std::size_t index = (same_ranks ? own : copies->second.begin())->second;
    const Record& record = manifest_.records[index];
    const auto& [known, end] = instances.at(want.instance);
    std::vector<i64> shape = want.part.shape;
    bool fits = shape == record.shape;
    if (!want.part.shape_known()) {
      shape = known ? known->shape : std::vector{end};
      fits = known ? shape == record.shape &&
                         want.part.flat.value().end <= Part{shape, known->indices, {}}.elements()
                   : end == record.elements();
    }
    if (fits && (want.type == record.type || (want.type.converts && record.type.converts))) {
      return static_cast<i64>(index);
    }
    unfit_.insert(cat("'", names[0], "' (", record.type.name, " ", record.shape, " there, ",
                      want.type.name, " ", shape, " here)"));
    return -1;
  }

  [[nodiscard]] std::string describe() const {
    std::set<std::string> unexpected;
    for (const Record& record : manifest_.records) {
      const bool counts =
          record.kind == TensorKind::parameter || (has_model_ && record.kind < TensorKind::state);
      if (counts && !claimed_.contains(record.name)) unexpected.insert(cat("'", record.name, "'"));
    }
    std::string text;
    const auto add = [&text](const char* title, const std::set<std::string>& items) {
      for (const std::string& item : items) {
        text +=
            cat(item == *items.begin() ? cat(text.empty() ? "" : " ", title, ": ") : ", ", item);
      }
      if (!items.empty()) text += '.';
    };
    add("Missing from the checkpoint", missing_);
    add("Only in the checkpoint", unexpected);
    add("Of another shape or type", unfit_);
    return text;
  }

  const Manifest& manifest_;
  std::vector<std::vector<Want>> wants_;
  bool has_model_ = false;
  std::map<std::string, std::map<i64, Instance>> instances_;
  std::map<std::string_view, std::map<std::optional<int>, std::size_t>> copies_;
  std::map<std::string_view, std::string_view> aliases_;
  std::set<std::string> claimed_;
  std::set<std::string> missing_;
  std::set<std::string> unfit_;
};

}  // namespace

Matches match(Communicator& group, const Manifest& manifest,
              const std::vector<LocalPart>& local_parts, bool has_model) {
  const std::string reply =
      ask_rank_0(group, wants_of(local_parts, has_model),
                 [&](const auto& all) { return Matcher(manifest, all).replies(); });
  Reader in(reply);
  Matches matches{{}, std::string(in.text())};
  for (const LocalPart& local_part : local_parts) {
    const i64 record = in.number();
    if (record < 0) continue;
    Target target{&local_part, &manifest.records.at(record), local_part.part, local_part.uncut};
    if (!local_part.part.shape_known()) {
      const Part known = decode_part(in.text());
      target.part = with_product_of(local_part.part, known);
      target.uncut = with_product_of(local_part.uncut, known);
    }
    matches.targets.push_back(std::move(target));
  }
  return matches;
}

}  // namespace halfstep::checkpoint
