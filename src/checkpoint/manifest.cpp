// A manifest as JSON, written and parsed. Nothing in a parsed text is trusted.
#include "checkpoint/manifest.h"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "comm/wire.h"
#include "core/float_mode.h"
#include "math/low_precision.h"

std::string halfstep::to_string(TensorKind kind) {
  constexpr std::array kNames{"parameter", "weight", "buffer", "state", "extra"};
  return kNames.at(static_cast<std::size_t>(kind));
}

namespace halfstep::checkpoint {
namespace {

/// Serializes only the values, so that an editor may change the spacing, the keys' order and how
/// numbers are spelt. The nesting is bounded by the parser.
void add_values(const Json& value, std::string& out) {
  const auto add_text = [&out](const std::string& text) {
    out += cat("s", text.size(), ":", text);
  };
  if (value.is_number()) {
    out += "n" + to_hex(bit_cast<u64>(value.get<double>() + 0.0));
  } else if (value.is_string()) {
    add_text(value.get_ref<const std::string&>());
  } else if (value.is_array()) {
    out += '[';
    for (const Json& item : value) add_values(item, out);
    out += ']';
  } else if (value.is_object()) {
    out += '{';
    for (const auto& item : value.items()) {
      add_text(item.key());
      add_values(item.value(), out);
    }
    out += '}';
  } else {
    out += value.dump();
  }
}

/// The checksum that detects a damaged manifest.
u64 checksum_of(const Json& manifest) {
  std::string values;
  add_values(manifest, values);
  return hash_of(values);
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json json_of(const RunState& run) {
  Json json{{"steps", run.steps},
            {"hopeless_skips", run.hopeless_skips},
            {"loss_scale_override", or_null(run.loss_scale_override)},
            {"loss_scale", nullptr}};
  if (!run.recent_norms.empty()) json["recent_norms"] = run.recent_norms;
  if (run.spikes_in_a_row > 0) json["spikes_in_a_row"] = run.spikes_in_a_row;
  if (run.seed) json["seed"] = to_hex(*run.seed);
  if (!run.loss_scale) return json;
  const LossScaleSettings& s = run.loss_scale->settings();
  const LossScaleState& state = run.loss_scale->state();
  json["loss_scale"] = {{"policy", to_string(s.policy)},
                        {"init_scale", or_null(s.init_scale)},
                        {"growth_factor", or_null(s.growth_factor)},
                        {"backoff_factor", or_null(s.backoff_factor)},
                        {"growth_interval", or_null(s.growth_interval)},
                        {"hysteresis", or_null(s.hysteresis)},
                        {"consecutive_hysteresis", s.consecutive_hysteresis},
                        {"min_scale", or_null(s.min_scale)},
                        {"max_scale", or_null(s.max_scale)},
                        {"raise_error_at_min_scale", or_null(s.raise_error_at_min_scale)},
                        {"scale", state.scale},
                        {"clean_steps", state.clean_steps},
                        {"hysteresis_left", state.hysteresis_left}};
  return json;
}

Json json_of(const SavedGroup& group, bool with_rule) {
  Json json{{"index", group.index}, {"name", group.name}, {"notes", group.notes}};
  if (with_rule) json["rule"] = group.rule;
  for_each_setting(group, [&]<class T>(const std::string& key, const T& value) {
    if (is_always_stored(key) || value != T{}) json[key] = value;
  });
  return json;
}

Json json_of(const StoredPiece& piece) {
  Json json{{"file", piece.file}, {"id", piece.id}};
  if (piece.step > 0) json["step"] = piece.step;
  if (piece.phase > 0) json["phase"] = piece.phase;
  if (piece.group) json["group"] = *piece.group;
  const Part& part = piece.part;
  if (part.flat) json["flat"] = {part.flat->begin, part.flat->end};
  if (part.indices == whole_part(part.shape).indices) return json;
  for (const Ranges& ranges : part.indices) {
    Json list = Json::array();
    for (const Range& range : ranges) list.push_back({range.begin, range.end});
    json["indices"].push_back(list);
  }
  return json;
}

Json json_of(const Record& record) {
  Json json{{"name", record.name},    {"kind", to_string(record.kind)},
            {"shape", record.shape},  {"dtype", record.type.name},
            {"slots", Json::array()}, {"pieces", Json::array()}};
  if (record.rank) json["rank"] = *record.rank;
  if (!record.aliases.empty()) json["aliases"] = record.aliases;
  for (const Slot& slot : record.slots) {
    json["slots"].push_back({{"name", slot.name},
                             {"dtype", slot.type.name},
                             {"fingerprint", to_hex(slot.fingerprint)}});
  }
  for (const StoredPiece& piece : record.pieces) json["pieces"].push_back(json_of(piece));
  return json;
}

std::optional<double> number_in(const Field& field, const std::string& key) {
  return field.has(key) ? std::optional(field[key].number()) : std::nullopt;
}

RunState run_of(const Field& field) {
  constexpr i64 kAny = std::numeric_limits<i64>::max();
  RunState run{field["steps"].count(), field["hopeless_skips"].count(), std::nullopt,
               number_in(field, "loss_scale_override")};
  if (field.has("loss_scale")) {
    const Field s = field["loss_scale"];
    run.loss_scale.emplace(
        LossScaleSettings{scale_policy(shortened(s["policy"].text())), s["init_scale"].number(),
                          s["growth_factor"].number(), s["backoff_factor"].number(),
                          s["growth_interval"].count(kAny), s["hysteresis"].count(kAny),
                          s["consecutive_hysteresis"].flag(), number_in(s, "min_scale"),
                          number_in(s, "max_scale"), s["raise_error_at_min_scale"].flag()},
        LossScaleState{s["scale"].number(), s["clean_steps"].count(),
                       s["hysteresis_left"].count(kAny)});
  }
  if (field.has("recent_norms")) {
    for (const Field& norm : field["recent_norms"].items(kMostItems)) {
      run.recent_norms.push_back(norm.number());
    }
  }
  if (field.has("spikes_in_a_row")) run.spikes_in_a_row = field["spikes_in_a_row"].count();
  if (field.has("seed")) run.seed = field["seed"].hex();
  validate(run);
  return run;
}

SavedGroup group_of(const Field& field, const std::string& common_rule) {
  SavedGroup group{static_cast<std::size_t>(field["index"].count()),
                   field["name"].text(),
                   {},
                   field["notes"].text(),
                   common_rule == math::kMixedRules ? field["rule"].text() : common_rule};
  for (const math::SettingKey& key : math::keys_of(math::rule_named(group.rule), true)) {
    if (!is_always_stored(key.name) && !field.has(key.name)) {
      set_value(*key.settings[0], group.hyperparameters, 0);
      continue;
    }
    const Field stored = field[key.name];
    const auto items = key.is_list() ? stored.items(key.settings.size()) : std::vector{stored};
    if (items.size() < key.settings.size())
      stored.fail(cat("must be ", key.settings.size(), " numbers"));
    for (std::size_t i = 0; i < items.size(); ++i) {
      const double value = key.is_flag() ? static_cast<double>(items[i].flag()) : items[i].number();
      set_value(*key.settings[i], group.hyperparameters, value);
    }
  }
  validate(group.hyperparameters);
  return group;
}

Range range_of(const Field& field) {
  const auto [begin, end] = field.pair();
  return {begin.count(), end.count()};
}

StoredPiece piece_of(const Field& field, const Record& record, const Manifest& manifest) {
  Placement placement{.name = record.name, .global_shape = record.shape};
  if (field.has("flat")) placement.flat = range_of(field["flat"]);
  if (field.has("indices")) {
    for (const Field& list : field["indices"].items(kMostDims)) {
      Ranges& ranges = placement.indices.emplace_back();
      for (const Field& range : list.items(kMostItems)) ranges.push_back(range_of(range));
    }
  }
  StoredPiece piece{static_cast<std::size_t>(field["file"].count(std::ssize(manifest.files) - 1)),
                    field["id"].count(), part_of(placement)};
  if (field.has("step")) piece.step = field["step"].count();
  if (field.has("phase")) piece.phase = field["phase"].count(math::kGroup - 1);
  if (field.has("group")) piece.group = field["group"].count(std::ssize(manifest.groups) - 1);
  return piece;
}

const std::string& name_of(const Field& field) {
  field.expect(!field.text().empty() && field.text().size() <= kMostNameBytes,
               "a name of 1 to 4096 bytes");
  return field.text();
}

ElementType type_of(const Field& field) {
  const auto type = element_type(field.text());
  if (!type) field.fail("is no known type");
  return *type;
}

TensorKind kind_of(const Field& field) {
  for (const auto kind : {TensorKind::parameter, TensorKind::weight, TensorKind::buffer,
                          TensorKind::state, TensorKind::extra}) {
    if (field.text() == to_string(kind)) return kind;
  }
  field.fail("is no known kind");
}

/// The rule of the groups that a tensor's pieces were in. Without any, only its rounding matters.
const math::RuleInfo& rule_of(const std::vector<Field>& pieces, const Manifest& manifest) {
  const std::string* rule = nullptr;
  for (const Field& piece : pieces) {
    if (!piece.has("group")) continue;
    const SavedGroup& group =
        manifest.groups[piece["group"].count(std::ssize(manifest.groups) - 1)];
    piece.expect(rule == nullptr || *rule == group.rule, "of the same rule as the other pieces");
    rule = &group.rule;
  }
  if (rule == nullptr && !manifest.groups.empty()) rule = &manifest.groups[0].rule;
  return math::rule_named(rule == nullptr ? "adamw" : *rule);
}

void read_slots(const Field& field, const Manifest& manifest, Record& record) {
  const auto moments = record.rule->state;
  for (const Field& slot : field.items(1 + moments.size())) {
    const ElementType type = type_of(slot["dtype"]);
    record.slots.push_back({name_of(slot["name"]), type, slot["fingerprint"].hex()});
    slot["dtype"].expect(
        record.slots[0].name == "value"
            ? type == record.type
            : (type.converts || (record.slots.size() > 1 && record.slots.back().coded())) &&
                  record.type.converts,
        "of a type that suits the tensor");
  }
  const auto& slots = record.slots;
  const std::size_t least = manifest.moments ? record.rule->least_moments : 0;
  const bool trained = slots.size() > least && (manifest.moments || slots.size() == 1) &&
                       slots[0].name == "master" && record.kind == TensorKind::parameter &&
                       std::equal(slots.begin() + 1, slots.end(), moments.begin(),
                                  [](const Slot& slot, const math::StateSlot& known) {
                                    return slot.name == known.name;
                                  });
  field.expect(trained || (slots.size() == 1 && slots[0].name == "value"),
               "a value, or a parameter's master and the moments that were saved");
}

/// The budget left for further pieces, which bounds a reader's work by the size of the files.
struct Room {
  std::vector<u64> bytes;  // The bytes left in each file.
  std::size_t dims = kMostPieceDims;

  void take(const Field& field, const Record& record, const StoredPiece& piece,
            const Manifest& manifest) {
    u64 needed = 0;
    for (const Slot& slot : record.slots) needed += piece.part.elements() * slot.type.size();
    if (needed > bytes[piece.file]) {
      const StoredFile& file = manifest.files[piece.file];
      field.fail(cat("does not fit in the ", file.bytes, " bytes of '", file.name, "'"));
    }
    if (record.shape.size() > dims) field.fail("brings all pieces' dimensions to more than 2^23");
    bytes[piece.file] -= needed;
    dims -= record.shape.size();
  }
};

Record record_of(const Field& field, const Manifest& manifest, Room& room) {
  Record record{name_of(field["name"]), kind_of(field["kind"])};
  if (field.has("rank")) {
    record.rank = static_cast<int>(field["rank"].count(manifest.ranks - 1));
    field.expect(record.kind >= TensorKind::buffer, "a buffer, a state or an extra to have a rank");
  }
  for (const Field& size : field["shape"].items(kMostDims)) record.shape.push_back(size.count());
  field["shape"].expect(is_within_limits(record.shape), "of at most 2^48 elements");
  record.type = type_of(field["dtype"]);
  if (field.has("aliases")) {
    for (const Field& alias : field["aliases"].items(kMostItems)) {
      record.aliases.push_back(name_of(alias));
    }
  }
  const auto items = field["pieces"].items(kMostItems);
  record.rule = &rule_of(items, manifest);
  read_slots(field["slots"], manifest, record);

  std::set<std::pair<std::size_t, i64>> seen;
  i64 left = record.elements();
  for (const Field& item : items) {
    const StoredPiece& piece = record.pieces.emplace_back(piece_of(item, record, manifest));
    item.expect(seen.emplace(piece.file, piece.id).second, "the only one with its file and id");
    item.expect(piece.part.elements() > 0 || (record.elements() == 0 && seen.size() == 1),
                "of at least one element, or an empty tensor's only piece");
    left -= piece.part.elements();
    if (left < 0) break;
    room.take(item, record, piece, manifest);
  }
  field["pieces"].expect(left == 0 && !record.pieces.empty(), "as large together as the tensor");
  return record;
}

StoredFile file_of(const Field& field) {
  const std::string& name = name_of(field["name"]);
  field["name"].expect(name.find_first_of(std::string("/\\\0", 3)) == std::string::npos &&
                           name.ends_with(".safetensors"),
                       "the name of a .safetensors file in the folder itself");
  return {name, static_cast<u64>(field["bytes"].count()), field["header"].hex()};
}

void check_identity(Json& json, const std::string& file) {
  const Field top(json, file);
  require<CheckpointError>(top.has("format") && top["format"].json() == kFormat, "'", file,
                           "' is not the manifest of a halfstep checkpoint.");
  const i64 version = top["format_version"].count();
  require<CheckpointError>(version >= 1 && version <= kFormatVersion, "'", file,
                           "' has format_version ", version, ", and this halfstep reads 1 up to ",
                           kFormatVersion, ". A newer one needs a newer halfstep.");
  if (!json.contains("checksum")) top.fail("lacks 'checksum'");
  if (!top.has("checksum")) return;
  const u64 expected = top["checksum"].hex();
  json.erase("checksum");
  require<CheckpointError>(checksum_of(json) == expected, "'", file, "' is damaged: its values do ",
                           "not match its checksum. If you changed one on purpose, set ",
                           "\"checksum\" to null.");
}

Manifest manifest_of(const Field& top) {
  Manifest manifest;
  manifest.format_version = static_cast<int>(top["format_version"].count(kFormatVersion));
  const std::string& rule = top["rule"].text();
  if (rule != math::kMixedRules) math::rule_named(rule);
  manifest.ranks = static_cast<int>(top["ranks"].count(kMostItems));
  manifest.moments = top["moments"].flag();
  if (top.has("run")) manifest.run = run_of(top["run"]);
  for (const Field& group : top["groups"].items(kMostItems)) {
    manifest.groups.push_back(group_of(group, rule));
  }
  std::set<std::string> files;
  Room room;
  for (const Field& file : top["files"].items(kMostItems)) {
    file.expect(files.insert(manifest.files.emplace_back(file_of(file)).name).second,
                "listed once");
    room.bytes.push_back(manifest.files.back().bytes);
  }
  std::set<std::tuple<bool, std::string, std::optional<int>>> names;
  for (const Field& item : top["tensors"].items(kMostItems)) {
    const Record& record = manifest.records.emplace_back(record_of(item, manifest, room));
    item.expect(names.emplace(record.kind == TensorKind::extra, record.name, record.rank).second,
                "the only one of its name");
  }
  return manifest;
}

}  // namespace

std::string key_of(std::string_view tensor, std::string_view slot, i64 id) {
  return cat(tensor, ":", slot, ":", id);
}

std::string print_manifest(const Manifest& manifest) {
  const DefaultFloatMode mode;
  Json json{{"format", kFormat},           {"format_version", manifest.format_version},
            {"rule", manifest.rule()},     {"ranks", manifest.ranks},
            {"moments", manifest.moments}, {"run", manifest.run ? json_of(*manifest.run) : Json()},
            {"groups", Json::array()},     {"files", Json::array()},
            {"tensors", Json::array()}};
  const bool is_mixed = manifest.rule() == math::kMixedRules;
  for (const SavedGroup& group : manifest.groups)
    json["groups"].push_back(json_of(group, is_mixed));
  for (const auto& [name, bytes, header] : manifest.files) {
    json["files"].push_back({{"name", name}, {"bytes", bytes}, {"header", to_hex(header)}});
  }
  for (const Record& record : manifest.records) json["tensors"].push_back(json_of(record));
  json["checksum"] = to_hex(checksum_of(json));

  // Put each item of a list on its own line.
  std::string text;
  for (const char* key : {"format", "format_version", "checksum", "rule", "ranks", "moments", "run",
                          "groups", "files", "tensors"}) {
    const Json& value = json[key];
    text += cat(text.empty() ? "{" : ",", "\n \"", key, "\": ");
    if (!value.is_array() || value.empty()) {
      text += print_json(value);
      continue;
    }
    for (const Json& item : value)
      text += cat(&item == &value[0] ? "[" : ",", "\n  ", print_json(item));
    text += "\n ]";
  }
  text += "\n}\n";
  try {
    parse_manifest(text, kManifestName);
  } catch (const CheckpointError& error) {
    throw ArgumentError(cat("This checkpoint could not be read back. ", error.what()));
  }
  return text;
}

Manifest parse_manifest(std::string_view text, const std::string& file) {
  require<CheckpointError>(text.size() <= kMostManifestBytes, "'", file, "' has ", text.size(),
                           " bytes, and a manifest has at most ", kMostManifestBytes, ".");
  const DefaultFloatMode mode;  // Reading a decimal number follows the rounding mode.
  Json json = parse_json(text, file);
  check_identity(json, file);
  try {
    return manifest_of({json, file});
  } catch (const ArgumentError& error) {
    throw CheckpointError(cat("In '", file, "': ", error.what()));
  }
}

std::string read_manifest(const Path& folder) {
  std::error_code error;
  require<CheckpointError>(exists(folder / kManifestName, error) || error,
                           "There is no checkpoint at '", folder.native(), "': it ",
                           !exists(folder, error) ? "does not exist."
                           : is_directory(folder, error)
                               ? "has no manifest.json."
                               : "is a file, and a checkpoint is a folder.");
  const Descriptor file = open_to_read(folder / kManifestName);
  const u64 bytes = file.size();
  require<CheckpointError>(bytes <= kMostManifestBytes, "'", file.path().native(), "' has ", bytes,
                           " bytes, and a manifest has at most ", kMostManifestBytes, ".");
  return file.read(0, bytes);
}

}  // namespace halfstep::checkpoint
