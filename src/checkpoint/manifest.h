// What a checkpoint holds, and in which files. docs/format.md describes its JSON.
#pragma once

#include <halfstep/checkpoint.h>

#include "checkpoint/elements.h"
#include "checkpoint/files.h"
#include "layout/part.h"

namespace halfstep::checkpoint {

inline constexpr const char* kFormat = "halfstep";
inline constexpr int kFormatVersion = 1;
inline constexpr const char* kManifestName = "manifest.json";
inline constexpr u64 kMostManifestBytes = u64{128} << 20;
inline constexpr std::size_t kMostItems = std::size_t{1} << 20;  ///< The limit for any list.
inline constexpr std::size_t kMostNameBytes = 4096;
/// A limit on the dimensions of all pieces together: each takes memory, however short its text.
inline constexpr std::size_t kMostPieceDims = std::size_t{1} << 23;

/// One of the arrays that a tensor has. The first is its value.
struct Slot {
  std::string name;
  ElementType type;
  u64 fingerprint = 0;

  /// Whether this is an 8-bit moment. Each piece then has an array of scales too.
  [[nodiscard]] bool coded() const { return type.name == "U8" && name != "value"; }
  [[nodiscard]] std::string scales_name() const { return name + "_scales"; }
};

/// A part of a tensor, of which one file has an array for each slot.
struct StoredPiece {
  std::size_t file = 0;
  i64 id = 0;
  Part part;
  i64 step = 0;
  std::optional<std::size_t> group{};
  i64 phase = 0;  ///< The first element's place among those that share an 8-bit scale.
};

struct Record {
  std::string name;
  TensorKind kind = TensorKind::parameter;
  std::optional<int> rank{};
  std::vector<i64> shape{};
  ElementType type{};  ///< The dtype in the model.
  std::vector<std::string> aliases{};
  std::vector<Slot> slots{};
  std::vector<StoredPiece> pieces{};
  const math::RuleInfo* rule = &math::rule_named("adamw");  ///< The rule of the pieces' groups.

  [[nodiscard]] i64 elements() const { return TensorView{.shape = shape}.elements(); }
};

struct StoredFile {
  std::string name;
  u64 bytes = 0;
  u64 header = 0;  ///< The hash of the file's header.
};

struct Manifest {
  int format_version = kFormatVersion;
  int ranks = 1;
  bool moments = true;
  std::optional<RunState> run{};
  std::vector<SavedGroup> groups{};
  std::vector<StoredFile> files{};
  std::vector<Record> records{};

  /// The name of the rule that all groups share, or else math::kMixedRules.
  [[nodiscard]] std::string rule() const {
    return groups.empty() ? "adamw" : math::common_rule(groups, [](auto& g) { return g.rule; });
  }
};

/// Calls `take(key, value)` for each setting of the group, and for the other fields of
/// Hyperparameters. A value is a bool, a double or a vector of them.
template <class Take>
void for_each_setting(const SavedGroup& group, const Take& take) {
  for (const math::SettingKey& key : math::keys_of(math::rule_named(group.rule), true)) {
    std::vector<double> values;
    values.reserve(key.settings.size());
    for (const auto* setting : key.settings)
      values.push_back(value_of(*setting, group.hyperparameters));
    key.is_list()   ? take(key.name, values)
    : key.is_flag() ? take(key.name, values[0] != 0)
                    : take(key.name, values[0]);
  }
}

/// Whether a manifest has this setting even where it is 0 or false.
inline bool is_always_stored(std::string_view key) {
  return key == "lr" || key == "betas" || key == "eps" || key == "weight_decay" ||
         key == "maximize";
}

/// The array's name in its file.
std::string key_of(std::string_view tensor, std::string_view slot, i64 id);

/// Throws ArgumentError for what `parse_manifest` would refuse.
std::string print_manifest(const Manifest& manifest);
Manifest parse_manifest(std::string_view text, const std::string& file);
std::string read_manifest(const Path& folder);

}  // namespace halfstep::checkpoint
