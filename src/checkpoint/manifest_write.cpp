// Writes a manifest as JSON.
#include "checkpoint/json.h"
#include "checkpoint/manifest.h"
#include "checkpoint/manifest_checksum.h"
#include "core/float_mode.h"

namespace halfstep::checkpoint {
namespace {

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

}  // namespace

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

}  // namespace halfstep::checkpoint
