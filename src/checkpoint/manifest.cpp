// A manifest as JSON, written and parsed. Nothing in a parsed text is trusted.
#include "checkpoint/manifest.h"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/fields.h"
#include "checkpoint/settings.h"
#include "comm/wire.h"
#include "core/float_mode.h"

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

Json json_of_record(const Record& record) {
  Json json{{"name", record.name},    {"kind", to_string(record.kind)},
            {"shape", record.shape},  {"dtype", record.type.name},
            {"slots", Json::array()}, {"pieces", record.pieces}};
  if (record.first_rank) json["first_rank"] = *record.first_rank;
  if (record.complex) json["complex"] = true;
  if (!record.aliases.empty()) json["aliases"] = record.aliases;
  if (!record.notes.empty()) json["notes"] = record.notes;
  if (!record.rule.empty()) json["rule"] = record.rule;
  if (record.step > 0) json["step"] = record.step;
  for (const Slot& slot : record.slots) {
    json["slots"].push_back({{"name", slot.name}, {"dtype", slot.type.name}});
    if (slot.coded() && slot.square) json["slots"].back()["square"] = true;
  }
  return json;
}

TensorKind kind_of(const Field& field) {
  for (const auto kind : {TensorKind::parameter, TensorKind::weight, TensorKind::buffer,
                          TensorKind::state, TensorKind::extra}) {
    if (field.text() == to_string(kind)) return kind;
  }
  field.fail("is no known kind");
}

Record record_of(const Field& field, const Manifest& manifest) {
  Record record = described_record(field);
  if (field.has("first_rank")) {
    record.first_rank = static_cast<int>(field["first_rank"].count(manifest.ranks - 1));
    field.expect(record.kind >= TensorKind::buffer, "a buffer, a state or an extra to have a rank");
  }
  record.complex = field.flag("complex");
  field.expect(!record.complex ||
                   (record.type.converts && !record.shape.empty() && record.shape.back() == 2),
               "pairs of floating-point numbers to be complex");
  if (field.has("notes")) record.notes = field["notes"].text();
  if (field.has("rule")) record.rule = name_of(field["rule"]);
  if (field.has("step")) record.step = field["step"].count();
  record.pieces = field["pieces"].count();
  const bool left_out = record.pieces == 0 && record.kind <= TensorKind::weight &&
                        field["slots"].items(kMostSlots).empty();
  if (!left_out) read_slots(field["slots"], manifest, record);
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
  const bool is_version_1 = manifest.format_version == 1;
  manifest.ranks = static_cast<int>(top["ranks"].count(kMostItems));
  manifest.moments = top["moments"].flag();
  if (top.has("run")) manifest.run = run_of(top["run"]);
  const std::string common_rule = is_version_1 ? top["rule"].text() : math::kMixedRules;
  if (common_rule != math::kMixedRules) math::rule_named(common_rule);
  for (const Field& field : top["groups"].items(kMostItems)) {
    const std::string& rule =
        common_rule == math::kMixedRules ? name_of(field["rule"]) : common_rule;
    const SavedGroup& group = manifest.groups.emplace_back(group_of(field, rule));
    if (manifest.unknown.empty()) manifest.unknown = unknown_in(field, group);
  }
  std::set<std::string> files;
  for (const Field& field : top["files"].items(kMostItems)) {
    StoredFile& file = manifest.files.emplace_back(file_of(field));
    field.expect(files.insert(file.name).second, "listed once");
    file.rank =
        static_cast<int>(is_version_1 ? files.size() - 1 : field["rank"].count(manifest.ranks - 1));
  }
  if (is_version_1) {
    read_version_1_tensors(top["tensors"], manifest);
    return manifest;
  }
  const auto tensors = top["tensors"].items(kMostItems);
  manifest.records.reserve(tensors.size());  // The keys point into the records.
  std::set<Record::Key> keys;
  for (const Field& field : tensors) {
    const Record& record = manifest.records.emplace_back(record_of(field, manifest));
    field.expect(keys.insert(record.key()).second, "the only one of its name");
  }
  return manifest;
}

void check_manifest_size(u64 bytes, const std::string& file) {
  require<CheckpointError>(bytes <= kMostManifestBytes, "'", file, "' has ", bytes,
                           " bytes, and a manifest has at most ", kMostManifestBytes, ".");
}

}  // namespace

std::optional<std::size_t> Record::slot_named(std::string_view slot) const {
  const auto found = std::ranges::find(slots, slot, &Slot::name);
  return found == slots.end() ? std::nullopt : std::optional(found - slots.begin());
}

Rest Record::rounding() const {
  const math::RuleInfo* known = math::find_rule(rule);
  return {nullptr, known != nullptr && known->update.whole_master ? DType::float32 : DType::int16};
}

std::vector<StoreEntry> Manifest::entries() const {
  std::vector<StoreEntry> all;
  all.reserve(files.size());
  for (const StoredFile& file : files) all.push_back({file.name, file.bytes});
  return all;
}

Record described_record(const Field& field) {
  Record record{.name = name_of(field["name"]),
                .kind = kind_of(field["kind"]),
                .shape = shape_of(field["shape"]),
                .type = type_of(field["dtype"])};
  if (field.has("aliases")) {
    for (const Field& alias : field["aliases"].items(kMostItems)) {
      record.aliases.push_back(name_of(alias));
    }
  }
  return record;
}

void read_slots(const Field& field, const Manifest& manifest, Record& record) {
  auto& slots = record.slots;
  for (const Field& item : field.items(kMostSlots)) {
    const Slot slot{name_of(item["name"]), type_of(item["dtype"]), item.flag("square")};
    item.expect(!record.slot_named(slot.name) && slot.name.find(':') == std::string::npos,
                "the only slot of its name, which has no colon");
    const bool floats = slot.type.converts || (!slots.empty() && slot.coded());
    item["dtype"].expect(slot.name == kValue ? slot.type == record.type && slots.empty()
                                             : floats && record.type.converts,
                         "of a type that suits the tensor");
    slots.push_back(slot);
  }
  bool sound =
      !slots.empty() && (slots[0].name == kValue ||
                         (slots[0].name == kMaster && record.kind == TensorKind::parameter));
  const math::RuleInfo* rule = math::find_rule(record.rule);
  if (sound && slots[0].name == kMaster && manifest.moments && rule != nullptr) {
    sound = std::ranges::all_of(rule->state.first(rule->least_moments), [&](const auto& state) {
      return record.slot_named(state.name).has_value();
    });
  }
  field.expect(sound && (!record.first_rank || slots.size() == 1),
               "a value, or a parameter's master and the moments that were saved");
}

CheckpointSummary summary_of(const Manifest& manifest) {
  const auto& groups = manifest.groups;
  CheckpointSummary summary{
      manifest.format_version,
      manifest.ranks,
      groups.empty() ? "adamw" : math::common_rule(groups, [](auto& group) { return group.rule; }),
      manifest.run,
      groups,
      {},
      {}};
  for (const StoredFile& file : manifest.files) summary.files.push_back({file.name, file.bytes});
  for (const Record& record : manifest.records) {
    TensorSummary tensor{record.name,
                         record.kind,
                         record.first_rank,
                         record.shape,
                         std::string(record.type.name),
                         {},
                         static_cast<std::size_t>(record.pieces),
                         record.step,
                         0,
                         record.notes};
    const u64 copies = record.first_rank ? record.pieces : 1;
    for (const Slot& slot : record.slots) {
      tensor.slots.push_back(slot.name);
      tensor.bytes += copies * record.elements() * slot.type.size();
    }
    summary.tensors.push_back(std::move(tensor));
  }
  return summary;
}

std::string print_manifest(const Manifest& manifest) {
  const DefaultFloatMode mode;
  Json json{{"format", kFormat},
            {"format_version", kFormatVersion},
            {"ranks", manifest.ranks},
            {"moments", manifest.moments},
            {"run", manifest.run ? json_of(*manifest.run) : Json()},
            {"groups", Json::array()},
            {"files", Json::array()},
            {"tensors", Json::array()}};
  for (const SavedGroup& group : manifest.groups) json["groups"].push_back(json_of(group));
  for (const StoredFile& file : manifest.files) {
    json["files"].push_back({{"name", file.name},
                             {"bytes", file.bytes},
                             {"header", to_hex(file.header)},
                             {"rank", file.rank}});
  }
  for (const Record& record : manifest.records) json["tensors"].push_back(json_of_record(record));
  json["checksum"] = to_hex(checksum_of(json));

  // Put each item of a list on its own line.
  std::string text;
  for (const char* key : {"format", "format_version", "checksum", "ranks", "moments", "run",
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
  json = nullptr;
  try {
    parse_manifest(text, kManifestName);
  } catch (const CheckpointError& error) {
    throw ArgumentError(cat("This checkpoint could not be read back. ", error.what()));
  }
  return text;
}

Manifest parse_manifest(std::string_view text, const std::string& file) {
  check_manifest_size(text.size(), file);
  const DefaultFloatMode mode;  // Reading a decimal number follows the rounding mode.
  Json json = parse_json(text, file);
  check_identity(json, file);
  try {
    return manifest_of({json, file});
  } catch (const ArgumentError& error) {
    throw CheckpointError(cat("In '", file, "': ", error.what()));
  }
}

std::optional<std::string> manifest_in(const Volume& volume) {
  if (volume.is_mounted()) {  // One descriptor, since a save may replace the file at any time.
    if (!volume.size(kManifestName)) return std::nullopt;
    const Descriptor file = open_to_read(volume.path(kManifestName));
    const u64 bytes = file.size();
    check_manifest_size(bytes, file.path());
    return file.read(0, bytes);
  }
  const auto bytes = volume.size(kManifestName);
  if (!bytes) return std::nullopt;
  check_manifest_size(*bytes, volume.path(kManifestName));
  return *bytes == 0 ? "" : volume.read_range(kManifestName, {0, *bytes});
}

std::string read_manifest(const Volume& volume) {
  if (auto text = manifest_in(volume)) return std::move(*text);
  std::error_code error;
  const Path folder = volume.folder();
  throw CheckpointError(
      cat("There is no checkpoint at '", volume.folder(), "': it ",
          !volume.is_mounted() || is_directory(folder, error)
              ? "has no manifest.json. If it holds a series of checkpoints, name one of them."
          : exists(folder, error) ? "is a file, and a checkpoint is a folder."
                                  : "does not exist."));
}

}  // namespace halfstep::checkpoint
