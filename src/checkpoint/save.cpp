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
#include "core/paths.h"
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
  /// Collective. Nothing is written yet.
  Saver(const Path& path, const Contents& contents, const SaveOptions& options, bool snapshot)
      : group_(ranks_of(contents)), rank_(group_->rank()) {
    std::vector<LocalPart> local_parts;
    raise_on_all_ranks(*group_, [&] {
      require(!path.empty(), "A checkpoint needs a path.");
      local_parts = local_parts_of(contents);
      stagers_.emplace(stagers_for(contents, local_parts));
    });
    SavePlan plan = plan_save(*group_, contents, options, local_parts, stagers_.value().stager());
    manifest_ = std::move(plan.manifest);
    agree(*group_, attempt([&] {
      file_.emplace(plan.assignments, local_parts, contents);
      names_.folder = absolute(Path(local_path(path)));  // The working folder may change.
      if (rank_ == 0) folder_.emplace(names_.folder);
      if (!snapshot) return;
      file_->snapshot(*stagers_);
      stagers_.emplace(1, nullptr);  // Training uses the thread pool.
    }));
    names_.id = gather_values(*group_, folder_ ? folder_->names().id : 0)[0];
  }

  void write() {
    failure_ =
        attempt([&] { file_.value().write(names_.file(rank_), names_.draft(rank_), *stagers_); });
    file_.reset();
  }

  /// Local. Whether the save is over for this rank: rank 0 commits once all files are there.
  bool try_to_commit() {
    if (folder_ && !failure_) {
      bool ready = false;
      failure_ = attempt([&] { ready = folder_->has_all_files(manifest_.ranks); });
      if (ready) commit();
    }
    return !folder_ || failure_;
  }

  /// Collective, after `write`.
  void conclude() {
    try {
      agree(*group_, failure_);
      if (folder_) commit();
      agree(*group_, failure_);
    } catch (...) {
      give_up();
      throw;
    }
  }

  /// Local, after `write`.
  void conclude_alone() {
    if (!try_to_commit()) {
      failure_.emplace(
          CheckpointError(cat("The save to '", names_.folder.native(), "' did not take ",
                              "effect: another rank never wrote its file.")));
    }
    give_up();
    if (failure_) failure_->raise();
  }

 private:
  void commit() {
    failure_ = attempt([&] { folder_.value().commit(std::move(manifest_)); });
    if (!failure_) folder_.reset();
  }

  void give_up() {
    if (folder_) folder_->abandon();
    folder_.reset();
  }

  std::shared_ptr<Communicator> group_;
  int rank_;
  std::optional<StagerPool> stagers_;
  Manifest manifest_;
  std::optional<RankFile> file_;
  std::optional<Folder> folder_;  // Set on rank 0, until the save is over.
  SaveNames names_;
  std::optional<Failure> failure_;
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
