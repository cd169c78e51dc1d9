#include <halfstep/checkpoint.h>

#include <algorithm>
#include <charconv>

#include "checkpoint/folder.h"
#include "core/text.h"

namespace halfstep {
namespace checkpoint {
namespace {

constexpr std::string_view kStepPrefix = "step-";

Path folder_of_step(const Path& root, i64 step) { return root / cat(kStepPrefix, step); }

/// The steps that have an entry in `root`, highest first.
std::vector<i64> steps_in(const Volume& root) {
  std::vector<i64> steps;
  for (const std::string& name : root.names()) {
    if (!name.starts_with(kStepPrefix)) continue;
    i64 step = -1;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == cat(kStepPrefix, step)) steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

/// Throws for a folder that cannot be read, so that a run does not silently go further back.
std::optional<i64> latest_step(const Path& root, const std::shared_ptr<Store>& store) {
  for (const i64 step : steps_in(*Volume::at(root, store))) {
    if (Volume::at(folder_of_step(root, step), store)->size(kManifestName)) return step;
  }
  return std::nullopt;
}

bool is_whole(const Volume& volume) {
  try {
    const auto files = parse_manifest(read_manifest(volume), kManifestName).entries();
    return volume.count_present(files) == files.size();
  } catch (const CheckpointError&) {
    return false;
  }
}

}  // namespace
}  // namespace checkpoint

CheckpointSeries::CheckpointSeries(const std::filesystem::path& root, std::int64_t keep,
                                   std::shared_ptr<Store> store)
    : root_(checkpoint::Volume::at(root, store)->folder()), keep_(keep), store_(std::move(store)) {
  require(keep >= 1, "keep must be at least 1, not ", keep, ".");
}

std::filesystem::path CheckpointSeries::folder_for(std::int64_t step) const {
  require(step >= 0, "The step must not be negative, but is ", step, ".");
  const i64 latest = checkpoint::latest_step(root_, store_).value_or(0);
  require(latest <= step, "'", root_.native(), "' has a checkpoint of step ", latest,
          ", so a resume would pass over that of step ", step,
          ". Move the later ones away, or save to another folder.");
  return checkpoint::folder_of_step(root_, step);
}

std::optional<std::filesystem::path> CheckpointSeries::latest() const {
  const auto step = checkpoint::latest_step(root_, store_);
  return step ? std::optional(checkpoint::folder_of_step(root_, *step)) : std::nullopt;
}

void CheckpointSeries::remove_old(std::int64_t step) const {
  using namespace checkpoint;
  const auto newest = Volume::at(folder_of_step(root_, step), store_);
  require<CheckpointError>(is_whole(*newest), "The checkpoint '", newest->folder(),
                           "' is not whole, or cannot be read.");
  i64 whole = 1;
  for (const i64 earlier : steps_in(*Volume::at(root_, store_))) {
    const Path folder = folder_of_step(root_, earlier);
    std::error_code error;
    // What a link points to was put there by the user.
    if (earlier >= step || (!store_ && !is_directory(symlink_status(folder, error)))) continue;
    const auto volume = Volume::at(folder, store_);
    if (volume->size(kManifestName) && (!is_whole(*volume) || ++whole <= keep_)) continue;
    Folder(*volume).remove();
  }
}

}  // namespace halfstep
