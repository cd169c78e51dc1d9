// What a checkpoint holds, and in which files. docs/reference/format.md describes its JSON.
#pragma once

#include <halfstep/checkpoint.h>

#include "checkpoint/elements.h"
#include "checkpoint/volume.h"
#include "layout/part.h"

namespace halfstep::checkpoint {

inline constexpr const char* kFormat = "halfstep";
inline constexpr int kFormatVersion = 2;
inline constexpr const char* kManifestName = "manifest.json";
inline constexpr u64 kMostManifestBytes = u64{512} << 20;
inline constexpr std::size_t kMostNameBytes = 4096;
inline constexpr std::size_t kMostSlots = 64;
inline constexpr const char* kValue = "value";
inline constexpr const char* kMaster = "master";

/// One of the arrays that a tensor has. The first is its value or its master.
struct Slot {
  std::string name;
  ElementType type;
  bool square = false;  ///< Whether 8-bit codes are those of a square, and have no sign.
  std::optional<u64> fingerprint{};  ///< Version 1 gives the whole tensor's.

  /// Whether this is 8-bit state. Each piece then has an array of scales too.
  [[nodiscard]] bool coded() const { return type.name == "U8" && name != kValue; }
  [[nodiscard]] std::string scales_name() const { return name + "_scales"; }
};

/// A tensor of the unsplit model.
struct Record {
  std::string name;
  TensorKind kind = TensorKind::parameter;
  /// Set if ranks each saved a copy: the lowest of them, whose shape, type and notes these are.
  std::optional<int> first_rank{};
  std::vector<i64> shape{};
  ElementType type{};  ///< The dtype in the model.
  bool complex = false;
  std::vector<std::string> aliases{};
  std::string notes{};
  std::string rule{};         ///< That of the pieces' groups, if they were in any.
  std::vector<Slot> slots{};  ///< None for a frozen weight that was left out.
  i64 pieces = 0;
  i64 step = 0;  ///< The highest step count of the pieces.

  [[nodiscard]] i64 elements() const { return TensorView{.shape = shape}.elements(); }
  [[nodiscard]] std::optional<std::size_t> slot_named(std::string_view slot) const;
  /// Makes `convert` round the master as the rule's steps do.
  [[nodiscard]] Rest rounding() const;

  /// What tells one record from all others.
  using Key = std::tuple<bool, std::string_view, bool>;
  [[nodiscard]] Key key() const {
    return {kind == TensorKind::extra, name, first_rank.has_value()};
  }
};

struct StoredArray {
  u64 offset = 0;  ///< Counted from the file's start.
  u64 fingerprint = 0;
};

/// A part of a tensor, of which one file has an array for each slot.
struct Piece {
  std::size_t record = 0;
  i64 id = 0;
  Part part{};
  i64 step = 0;
  std::optional<std::size_t> group{};
  i64 phase = 0;  ///< The first element's place among those that share an 8-bit scale.
  // A rank's own copy has its own type and notes, and the shape of `part`.
  int rank = 0;
  ElementType type{};
  std::string notes{};

  std::size_t file = 0;
  std::vector<StoredArray> arrays{};  ///< One for each slot.
  std::vector<StoredArray> scales{};  ///< One for each slot, set if that is coded.
};

struct StoredFile {
  std::string name;
  u64 bytes = 0;
  u64 header = 0;  ///< The hash of the file's header.
  int rank = 0;
  std::vector<Piece> pieces{};  ///< Only version 1 lists them in the manifest.
};

struct Manifest {
  int format_version = kFormatVersion;
  int ranks = 1;
  bool moments = true;
  std::optional<RunState> run{};
  std::vector<SavedGroup> groups{};
  std::vector<StoredFile> files{};
  std::vector<Record> records{};
  std::string unknown{};  ///< A rule or a setting that only a later release knows.

  [[nodiscard]] std::vector<StoreEntry> entries() const;
};

CheckpointSummary summary_of(const Manifest& manifest);

/// Prints the current version. Throws ArgumentError for what `parse_manifest` would refuse.
std::string print_manifest(const Manifest& manifest);
Manifest parse_manifest(std::string_view text, const std::string& file);
/// Empty if the folder has no manifest.
std::optional<std::string> manifest_in(const Volume& volume);
/// Throws if the folder has no manifest.
std::string read_manifest(const Volume& volume);

}  // namespace halfstep::checkpoint
