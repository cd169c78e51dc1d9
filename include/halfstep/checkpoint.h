// Checkpoints that survive a crash and load in any layout.
// docs/reference/format.md gives the format.
// In a path, a leading ~ is the home folder. A URL needs a Store.
#pragma once

#include <halfstep/optimizer.h>
#include <halfstep/store.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace halfstep {

enum class TensorKind : std::uint8_t {
  parameter,  ///< A parameter of the optimizer.
  weight,     ///< Another weight of the model, equal on all replicas.
  buffer,     ///< A buffer of the model. Replicas that differ each keep their own.
  state,      ///< An external rule's state. Replicas that differ each keep their own.
  extra,      ///< Unsplit, and returned by `load`. All ranks get rank 0's, unless `per_rank`.
};

std::string to_string(TensorKind kind);

/// A tensor to save or load that is not one of the optimizer's parameters.
struct NamedTensor {
  Placement placement;  ///< Must have a name.
  TensorView tensor;
  TensorKind kind = TensorKind::weight;
  /// The safetensors name of a type that DType lacks, such as "I64". `tensor` then has any type of
  /// that size.
  std::string stored_as{};
  std::vector<std::string> aliases{};  ///< The other names of a tied weight.
  bool per_rank = false;
  bool frozen = false;  ///< A weight that is not trained. See `SaveOptions::frozen`.
  std::string notes{};  ///< Text about a state, which `load` hands back.
  /// For `load` of an unsplit state: ignores `tensor`, and returns what was saved in
  /// `Loaded::extra`.
  bool hand_back = false;
};

/// Where an optimizer's parameter, or a range of it, lies in the unsplit model.
struct Location {
  std::size_t parameter = 0;
  Placement placement{};
  std::optional<Range> elements{};  ///< A range of the local tensor, read row-major.
  std::vector<std::string> aliases{};
  bool frozen = false;
  bool complex = false;  ///< Whether the last dimension holds real and imaginary parts.
};

/// The tensors that a rank saves, or loads into.
struct Contents {
  Optimizer* optimizer = nullptr;
  /// Where the parameters lie. By default, the placements that `distribute` was given.
  std::vector<Location> locations{};
  /// If false, `load` ignores the checkpoint's weights and buffers.
  bool has_model = false;
  std::vector<NamedTensor> tensors{};
  /// The ranks that take part. By default the optimizer's. All must see the same folder.
  std::shared_ptr<Communicator> group{};
  void* stream = nullptr;  ///< The cudaStream_t on which GPU memory is read and written.
  int threads = 0;
  std::shared_ptr<Store> store{};  ///< Where the folder is, if not on a mounted file system.
};

struct SaveOptions {
  bool moments = true;
  /// For each parameter group, text that `load` hands back.
  std::vector<std::string> group_notes{};
  /// If false, frozen weights for which the optimizer has no state are left out. A load checks
  /// their names and shapes, and leaves their values alone.
  bool frozen = true;
};

/// Collective. Once it returns the checkpoint is on disk. If it throws, or a process dies, the
/// folder holds the checkpoint from before or the new one. Throws CheckpointError or ArgumentError.
void save(const std::filesystem::path& folder, const Contents& contents,
          const SaveOptions& options = {});

/// A save that goes on in a thread, from a copy of the state in host memory. The checkpoint takes
/// effect as soon as all ranks have written, whether or not they wait.
class BackgroundSave {
 public:
  /// Collective. Returns once the state has been copied.
  BackgroundSave(const std::filesystem::path& folder, const Contents& contents,
                 const SaveOptions& options = {});
  BackgroundSave(BackgroundSave&&) noexcept;
  BackgroundSave& operator=(BackgroundSave&&) noexcept;
  /// Like `finish`, but ignores a failure.
  ~BackgroundSave();

  /// Local, and does not wait. Whether this rank's part is over, or has failed. On rank 0, whether
  /// the whole save is.
  [[nodiscard]] bool done() const;
  /// Collective, the first time. Throws on all ranks if the save failed on any.
  void wait();
  /// Local, for a rank that is about to exit: waits for its own part, and throws if that failed.
  /// Rank 0 gives the others a minute more than it took itself.
  void finish();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

struct SavedGroup {
  std::size_t index = 0;  ///< The group's index in the optimizer that saved it.
  std::string name{};
  Hyperparameters hyperparameters{};
  std::string notes{};
  std::string rule = "adamw";
};

struct ExtraTensor {
  std::string name;
  Tensor tensor;  ///< In host memory.
  std::string stored_as;
  bool per_rank = false;
  int rank = 0;  ///< The rank that saved it.
  TensorKind kind = TensorKind::extra;
  std::string notes{};
  std::int64_t instance = 0;  ///< For a state, that of the placement that asked for it.
};

struct Loaded {
  int ranks = 1;  ///< How many ranks saved. A rank gets its own extras only if as many load.
  /// For each of the optimizer's groups, the saved one that its parameters were in, if it was set.
  std::vector<std::optional<SavedGroup>> groups{};
  std::vector<ExtraTensor> extra{};
  std::string unmatched{};  ///< Without `strict`, what was left out.
};

struct TensorSummary {
  std::string name;
  TensorKind kind = TensorKind::parameter;
  /// Set if ranks each saved a copy of their own: the lowest of them, whose copy is described.
  std::optional<int> rank;
  std::vector<std::int64_t> shape;
  std::string dtype;               ///< The dtype in the model, by its safetensors name.
  std::vector<std::string> slots;  ///< Such as "master" and "exp_avg". None if it was left out.
  std::size_t pieces = 0;
  std::int64_t step = 0;  ///< The highest step count of the tensor's pieces.
  std::uint64_t bytes = 0;
  std::string notes{};
};

struct FileSummary {
  std::string name;
  std::uint64_t bytes = 0;
};

struct CheckpointSummary {
  int format_version = 0;
  int ranks = 0;
  std::string rule;  ///< The rule that all groups share, or "mixed".
  std::optional<RunState> run;
  std::vector<SavedGroup> groups;
  std::vector<FileSummary> files;
  std::vector<TensorSummary> tensors;
};

struct LoadOptions {
  /// If false, only the masters and the loss scale are loaded.
  bool moments = true;
  /// If false, tensors that are missing, unexpected or of another shape are left out.
  bool strict = true;
  /// Called when all is verified and nothing has changed yet. May throw an Error.
  std::function<void(const Loaded&)> accept{};
  /// If true, each rank gets the per-rank extras of all ranks that saved.
  bool all_ranks_extra = false;
  /// Returns further tensors to load, for state that only the checkpoint can tell of.
  std::function<std::vector<NamedTensor>(const CheckpointSummary&)> more_tensors{};
};

/// Collective. Matches tensors by name, and sets the weights from their masters. Throws
/// CheckpointError or ArgumentError on all ranks, before it changes anything.
Loaded load(const std::filesystem::path& folder, const Contents& contents,
            const LoadOptions& options = {});

/// A tensor of the unsplit model, row-major in host memory.
struct WholeTensor {
  std::string name;
  Tensor tensor;
  std::string stored_as{};  ///< As in NamedTensor.
  std::vector<std::string> aliases{};
  bool complex = false;  ///< As in Location.
};

struct GatherOptions {
  bool averages = false;      ///< Averages in place of masters.
  std::optional<int> rank{};  ///< The only rank that gets the tensors.
};

/// Collective. The unsplit model, with masters in place of the weights that are trained. The
/// tensors travel one at a time.
std::vector<WholeTensor> gather_masters(const Contents& contents,
                                        const GatherOptions& options = {});
/// Collective. Sets the weights and masters to the `given` tensors, of which each rank needs those
/// that it has a part of. Returns what does not match, for which `strict` throws ArgumentError
/// before anything changes.
std::string set_masters(const Contents& contents, std::span<const WholeTensor> given,
                        bool strict = true);

// The functions below need no model and no ranks.

/// A run's checkpoints: the folder `step-N` of `root` for each step, and no index. All calls are
/// local.
class CheckpointSeries {
 public:
  /// Throws ArgumentError unless `keep` is at least 1.
  CheckpointSeries(const std::filesystem::path& root, std::int64_t keep,
                   std::shared_ptr<Store> store = {});

  /// The folder to save `step` to. Throws ArgumentError if a later step has a checkpoint, since
  /// `latest` would go on returning that.
  [[nodiscard]] std::filesystem::path folder_for(std::int64_t step) const;
  /// The checkpoint of the highest step, even if it is damaged. A save that was cut short is none.
  [[nodiscard]] std::optional<std::filesystem::path> latest() const;
  /// Call once `step` is saved. Removes earlier checkpoints, until `keep` whole ones are left, and
  /// what earlier saves left when cut short. It removes only files that halfstep wrote.
  void remove_old(std::int64_t step) const;

 private:
  std::filesystem::path root_;
  std::int64_t keep_;
  std::shared_ptr<Store> store_;
};

/// Receives the bytes done so far, and the total.
using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// Reads only the manifest.
CheckpointSummary inspect_checkpoint(const std::filesystem::path& folder);
/// Reads everything. Throws CheckpointError for the first damage that it finds.
void verify_checkpoint(const std::filesystem::path& folder, const Progress& progress = {});
/// Writes the unsplit model's weights and buffers as one safetensors file, whole or not at all,
/// in a few megabytes of memory. Floating tensors get `dtype`, or else the one that they had in
/// the model. It replaces only a safetensors file that is no part of a checkpoint. Returns the
/// file's size. With `averages`, it writes the EMA in place of the masters.
std::uint64_t export_model(const std::filesystem::path& folder, const std::filesystem::path& file,
                           std::optional<DType> dtype = {}, const Progress& progress = {},
                           bool averages = false);

}  // namespace halfstep
