#include <halfstep/checkpoint.h>

#include <algorithm>
#include <charconv>

#include "checkpoint/archive.h"
#include "checkpoint/folder.h"
#include "core/paths.h"
#include "core/text.h"

namespace halfstep {
namespace checkpoint {
namespace {

constexpr std::string_view kStepPrefix = "step-";

Path folder_of_step(const Path& root, i64 step) { return root / cat(kStepPrefix, step); }

/// The steps that have an entry in `root`, highest first.
std::vector<i64> steps_in(const Path& root) {
  std::error_code error;
  if (!exists(root, error) && !error) return {};
  std::vector<i64> steps;
  for (const std::string& name : names_in(root)) {
    if (!name.starts_with(kStepPrefix)) continue;
    i64 step = -1;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == cat(kStepPrefix, step)) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

/// True for a folder that cannot be read too, so that a run does not silently go further back.
bool has_manifest(const Path& folder) {
  std::error_code error;
  return exists(folder / kManifestName, error) || error;
}

std::optional<i64> latest_step(const Path& root) {
  for (const i64 step : steps_in(root)) {
    if (has_manifest(folder_of_step(root, step))) return step;
  }
  return std::nullopt;
}

bool is_whole(const Path& folder) {
  try {
    Archive(folder).check_sizes();
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

}  // namespace
}  // namespace checkpoint

CheckpointSeries::CheckpointSeries(const std::filesystem::path& root, std::int64_t keep)
    : keep_(keep) {
  require(!root.empty(), "Checkpoints need a path.");
  require(keep >= 1, "keep must be at least 1, not ", keep, ".");
  root_ = absolute(std::filesystem::path(local_path(root)));  // The working folder may change.
}

std::filesystem::path CheckpointSeries::folder_for(std::int64_t step) const {
  require(step >= 0, "The step must not be negative, but is ", step, ".");
  const i64 latest = checkpoint::latest_step(root_).value_or(0);
  require(latest <= step, "'", root_.native(), "' has a checkpoint of step ", latest,
          ", so a resume would pass over that of step ", step,
          ". Move the later ones away, or save to another folder.");
  return checkpoint::folder_of_step(root_, step);
}

std::optional<std::filesystem::path> CheckpointSeries::latest() const {
  const auto step = checkpoint::latest_step(root_);
  return step ? std::optional(checkpoint::folder_of_step(root_, *step)) : std::nullopt;
}

void CheckpointSeries::remove_old(std::int64_t step) const {
  checkpoint::Archive(checkpoint::folder_of_step(root_, step)).check_sizes();
  i64 whole = 1;
  for (const i64 earlier : checkpoint::steps_in(root_)) {
    const auto folder = checkpoint::folder_of_step(root_, earlier);
    std::error_code error;
    // What a link points to was put there by the user.
    if (earlier >= step || !is_directory(symlink_status(folder, error))) continue;
    if (checkpoint::has_manifest(folder) && (!checkpoint::is_whole(folder) || ++whole <= keep_)) {
      continue;
    }
    checkpoint::Folder(folder).remove();
  }
}

}  // namespace halfstep
