#include <halfstep/checkpoint.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <tuple>

#include "checkpoint/folder.h"
#include "checkpoint/rank_file.h"
#include "comm/collectives.h"
#include "core/text.h"

namespace halfstep {
namespace checkpoint {

namespace {

/// Runs `work`, and returns any exception as a Failure that can be sent to the other ranks.
std::optional<Failure> attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return Failure(error);
  } catch (const std::exception& error) {
    return Failure(CheckpointError(cat("The save failed: ", error.what(), ".")));
  }
  return std::nullopt;
}

}  // namespace

/// One rank's part in a save.
class Saver {
 public:
  /// Collective. Checks everything, and then writes only the manifest's draft.
  Saver(const Path& path, const Contents& contents, const SaveOptions& options, bool snapshot)
      : group_(ranks_of(contents)) {
    std::vector<LocalPart> local_parts;
    raise_on_all_ranks(*group_, [&] {
      if (contents.optimizer != nullptr) contents.optimizer->check_intact();
      volume_ = Volume::at(path, contents.store);
      local_parts = local_parts_of(contents);
      stagers_.emplace(stagers_for(contents, local_parts));
    });
    SavePlan plan = plan_save(*group_, contents, options, local_parts, stagers_.value().stager());
    const SaveId id = id_ = gather_values(*group_, SaveId::random())[0];
    agree(*group_, attempt([&] {
      std::span<const Assignment> left = plan.assignments;
      while (files_.empty() || !left.empty()) {
        files_.push_back(std::make_unique<RankFile>(id, group_->rank(), files_.size(), left,
                                                    local_parts, contents));
        if (snapshot) files_.back()->snapshot(contents, *stagers_);
      }
      if (snapshot) stagers_.emplace(1, nullptr);  // Training uses the thread pool.
    }));
    const auto listed = texts_on_rank_0(*group_, list_files(plan));
    agree(*group_, attempt([&] {
      if (group_->rank() == 0) begin(id, std::move(plan.manifest), listed);
    }));
    agree(*group_, attempt([&] {
      require<CheckpointError>(
          volume_->size(id.manifest_draft()).has_value(), "'", volume_->folder(),
          "' lacks the file ",
          "that rank 0 has just written. All ranks must save to one folder, on a file system that ",
          "they share or at a URL, and no other run may.");
    }));
  }

  void write() {
    failure_ = attempt([&] {
      for (const auto& file : files_) file->write(*volume_, *stagers_);
    });
    files_.clear();
  }

  /// Local. Whether the save is over for this rank: rank 0 commits once all files are there.
  bool try_to_commit() {
    if (!folder_ || failure_) return true;
    bool is_stopped = false;
    failure_ = attempt([&] {
      seen_ += volume_->count_present(std::span(awaited_).subspan(seen_));
      is_stopped = seen_ < awaited_.size() && folder_->is_stopped();
    });
    if (!failure_ && seen_ == awaited_.size()) commit();
    return !folder_ || failure_ || is_stopped;
  }

  /// Local, after `write`. Without the draft, rank 0 stops waiting for this rank's files.
  void signal_failure() const {
    if (failure_ && !folder_) attempt([this] { volume_->remove(id_.manifest_draft()); });
  }

  /// Collective, after `write`.
  void conclude() {
    try {
      agree(*group_, failure_);
      if (folder_) commit();
      agree(*group_, failure_);
    } catch (...) {
      folder_.reset();
      throw;
    }
  }

  /// Local, after `write`.
  void conclude_alone() {
    try_to_commit();
    if (folder_ && !failure_) {
      failure_.emplace(
          CheckpointError(cat("The save to '", volume_->folder(), "' did not take ", "effect: '",
                              awaited_[seen_].name, "' never came, or another save began.")));
    }
    folder_.reset();
    if (failure_) failure_->raise();
  }

 private:
  [[nodiscard]] std::string list_files(const SavePlan& plan) const {
    Writer out;
    out.number(std::ssize(plan.assignments));
    for (const auto& file : files_) {
      out.text(file->entry().name);
      out.number(static_cast<i64>(file->entry().bytes));
      out.number(static_cast<i64>(file->entry().header));
    }
    return out.bytes();
  }

  void begin(SaveId id, Manifest manifest, const std::vector<std::string>& listed) {
    i64 unassigned = 0;
    for (const Record& record : manifest.records) unassigned += record.pieces;
    for (int rank = 0; rank < manifest.ranks; ++rank) {
      Reader in(listed[rank]);
      for (unassigned -= in.number(); !in.done();) {
        manifest.files.push_back({std::string(in.text()), static_cast<u64>(in.number()),
                                  static_cast<u64>(in.number()), rank});
      }
    }
    require<CheckpointError>(unassigned == 0, "The ranks do not agree on who writes what.");
    const std::string text = print_manifest(manifest);
    awaited_ = manifest.entries();
    folder_.emplace(*volume_).begin(id, text);
  }

  void commit() {
    failure_ = attempt([&] { folder_.value().commit(); });
    if (!failure_) folder_.reset();
  }

  std::shared_ptr<Communicator> group_;
  std::shared_ptr<const Volume> volume_;
  SaveId id_;
  std::optional<StagerPool> stagers_;
  std::vector<std::unique_ptr<RankFile>> files_;
  std::optional<Failure> failure_;
  // Rank 0's, until the save is over.
  std::optional<Folder> folder_;
  std::vector<StoreEntry> awaited_;
  std::size_t seen_ = 0;
};

}  // namespace checkpoint

void save(const std::filesystem::path& folder, const Contents& contents,
          const SaveOptions& options) {
  checkpoint::Saver saver(folder, contents, options, false);
  saver.write();
  saver.conclude();
}

// The thread never communicates, as training uses the communicator. Rank 0 polls the folder.
struct BackgroundSave::Parts {
  using Clock = std::chrono::steady_clock;

  Parts(const std::filesystem::path& folder, const Contents& contents, const SaveOptions& options)
      : saver(folder, contents, options, true), thread([this] {
          run();
          done = true;
        }) {}

  ~Parts() {
    try {
      end(false);
    } catch (...) {  // NOLINT(bugprone-empty-catch): nobody asked.
    }
  }
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;

  void run() {
    const auto start = Clock::now();
    saver.write();
    saver.signal_failure();
    const auto patience = Clock::now() - start + std::chrono::minutes(1);
    for (std::chrono::milliseconds pause{2}; !saver.try_to_commit();) {
      std::unique_lock lock(mutex);
      if (changed.wait_for(lock, pause, [this] { return ends_with_others; })) return;
      if (left_alone && Clock::now() > *left_alone + patience) return;
      pause = std::min(2 * pause, std::chrono::milliseconds(500));
    }
  }

  void end(bool with_others) {
    if (thread.joinable()) {
      {
        const std::scoped_lock lock(mutex);
        ends_with_others = with_others;
        left_alone = Clock::now();
      }
      changed.notify_all();
      thread.join();
      try {
        with_others ? saver.conclude() : saver.conclude_alone();
      } catch (...) {
        error = std::current_exception();
      }
    }
    if (error) std::rethrow_exception(error);
  }

  checkpoint::Saver saver;
  std::mutex mutex;
  std::condition_variable changed;
  bool ends_with_others = false;
  std::optional<Clock::time_point> left_alone;
  std::exception_ptr error;
  pid_t owner = getpid();
  std::atomic<bool> done = false;
  std::thread thread;
};

BackgroundSave::BackgroundSave(const std::filesystem::path& folder, const Contents& contents,
                               const SaveOptions& options)
    : parts_(std::make_unique<Parts>(folder, contents, options)) {}

BackgroundSave::BackgroundSave(BackgroundSave&&) noexcept = default;
BackgroundSave& BackgroundSave::operator=(BackgroundSave&&) noexcept = default;

// A forked child has no thread to wait for, and the files and the lock are its parent's.
BackgroundSave::~BackgroundSave() {
  // NOLINTNEXTLINE(bugprone-unused-return-value)
  if (parts_ && parts_->owner != getpid()) std::ignore = parts_.release();
}

bool BackgroundSave::done() const { return parts_->done; }

void BackgroundSave::wait() {
  require<CheckpointError>(parts_->owner == getpid(),
                           "Only the process that began a save can wait for it.");
  parts_->end(true);
}

void BackgroundSave::finish() {
  if (parts_->owner == getpid()) parts_->end(false);
}

}  // namespace halfstep
