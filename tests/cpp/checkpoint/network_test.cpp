// Shared file systems, whose locks hold on one host only, and whose answers may be stale.
#include <semaphore>

#include "disk.h"

namespace halfstep::test {
namespace {

/// A save in a thread, which stops once, before one of its file calls.
class PausedSave {
 public:
  PausedSave(const Path& folder, double value, int call)
      : calls_left_(call), thread_([=, this] {
          current = this;
          error_ = error_from<CheckpointError>([&] { save(folder, Weights(value).contents); });
          if (!has_paused_) stopped_.release();
        }) {
    stopped_.acquire();
  }

  static void before_call() {
    if (current == nullptr || current->calls_left_-- != 0) return;
    current->has_paused_ = true;
    current->stopped_.release();
    current->resumed_.acquire();
  }

  [[nodiscard]] bool has_paused() const { return has_paused_; }
  const std::string& finish() {
    resumed_.release();
    thread_.join();
    return error_;
  }

 private:
  static inline thread_local PausedSave* current = nullptr;

  int calls_left_;
  bool has_paused_ = false;
  std::string error_;
  std::binary_semaphore stopped_{0};
  std::binary_semaphore resumed_{0};
  std::jthread thread_;
};

TEST(Network, TwoHostsThatSaveToOneFolderLeaveAWholeCheckpointAtAllTimes) {
  Mount mount;
  mount.before_each_call = PausedSave::before_call;
  std::set<double> outcomes;
  int refusals = 0;
  for (int i = 0, more = 1; more != 0 && !HasFailure(); ++i) {
    for (int j = 0, later = 1; later != 0 && !HasFailure(); ++j) {
      SCOPED_TRACE(std::to_string(i) + " and " + std::to_string(j));
      const Scratch folder;
      save_weights(folder, 1);
      PausedSave first(folder, 2, i);
      PausedSave second(folder, 3, j);
      more = first.has_paused() ? 1 : 0;
      later = second.has_paused() ? 1 : 0;
      EXPECT_NO_THROW(saved_value(folder));
      const bool first_saved = first.finish().empty();
      EXPECT_NO_THROW(saved_value(folder));
      const bool second_saved = second.finish().empty();
      const double value = saved_value(folder);
      EXPECT_TRUE(value == 1   ? !first_saved && !second_saved
                  : value == 2 ? first_saved
                               : second_saved);
      outcomes.insert(value);
      refusals += first_saved ? 0 : 1;
    }
  }
  EXPECT_TRUE(outcomes.contains(2) && outcomes.contains(3) && refusals > 0);
}

TEST(Network, ASaveThatAnotherHostStopsSaysSo) {
  const Scratch folder;
  Mount mount;
  bool is_due = true;
  mount.before_each_call = [&] {
    const auto is_written = [](const std::string& name) { return name.ends_with(".safetensors"); };
    if (is_due && std::ranges::any_of(listing(folder), is_written)) {
      is_due = false;
      save(folder, Weights(2).contents);
    }
  };
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { save_weights(folder, 1); }),
                       {"Another save has begun"}));
  EXPECT_EQ(saved_value(folder), 2);
  EXPECT_EQ(listing(folder).size(), 2U);
}

TEST(Network, NamesThatAHostRemembersAsMissingAreFound) {
  const Scratch folder;
  Mount mount;
  mount.caches_missing_names = true;
  save_weights(folder, 1, 2);
  EXPECT_EQ(saved_value(folder), 1);
  run_ranks(2,
            [&](const Rank& rank) { BackgroundSave(folder, Weights(2, rank).contents).finish(); });
  EXPECT_EQ(saved_value(folder), 2);
}

TEST(Network, AFolderNeedNotHaveAnFsync) {
  for (const int code : {EINVAL, ENOTSUP, ENOSYS}) {
    const Scratch root;
    Mount mount;
    mount.folder_sync_error = code;
    save_weights(root / "run", 1, 2);
    EXPECT_EQ(saved_value(root / "run"), 1);
  }
}

TEST(Network, AMountThatCannotRenameIsToldToUseTheUrlBeforeAnyTensorIsWritten) {
  const Scratch folder;
  Mount mount;
  mount.rename_error = ENOSYS;
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { save_weights(folder, 1, 2); }),
                       {"manifest.draft", "its URL"}));
  EXPECT_TRUE(listing(folder).empty());
}

TEST(Network, RanksThatSeeDifferentFoldersAreToldSoBeforeAnyTensorIsWritten) {
  const std::array<Scratch, 2> folders;
  run_ranks(2, [&](const Rank& rank) {
    const auto call = [&] {
      const BackgroundSave save(folders[rank->rank()], Weights(1, rank).contents);
    };
    EXPECT_TRUE(contains(error_from<CheckpointError>(call), {"On rank 1", "one folder"}));
  });
  EXPECT_TRUE(listing(folders[0]).empty() && listing(folders[1]).empty());
}

}  // namespace
}  // namespace halfstep::test
