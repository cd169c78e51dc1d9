// A save that fails, dies or loses power at any of its file calls.
#include <cstring>

#include "disk.h"

namespace halfstep::test {
namespace {

/// The values that the checkpoint may have had after a power cut.
std::set<double> after_power_cuts(Disk& disk) {
  std::set<double> values;
  for (const Image& image : disk.take_power_cuts()) {
    const Scratch copy;
    for (const auto& [name, bytes] : image) write_file(copy / name, bytes);
    values.insert(saved_value(copy));
  }
  return values;
}

struct Scenario {
  int ranks;
  bool over_old;
  bool background;

  /// The error, which all ranks must get.
  [[nodiscard]] std::string try_to_save(const Path& folder, double value) const {
    std::vector<std::string> errors(ranks);
    run_ranks(ranks, [&](const Rank& rank) {
      const Weights weights(value, rank);
      errors[rank->rank()] = error_from<CheckpointError>([&] {
        background ? BackgroundSave(folder, weights.contents).wait()
                   : save(folder, weights.contents);
      });
    });
    EXPECT_EQ(errors.front(), errors.back());
    return errors[0];
  }

  /// Saves 1, then 2 with the fault, then 3. Returns the call that the fault hit, if any.
  [[nodiscard]] std::string suffer(const Fault& fault) const {
    const Scratch root;
    const Path folder = root / "run";
    Disk disk(root, folder);
    if (over_old) save_weights(folder, 1, ranks);
    const double old = over_old ? 1 : 0;
    const auto before = listing(folder);
    disk.take_power_cuts();

    disk.arm(fault);
    const std::string error = try_to_save(folder, 2);
    const std::string hit = disk.hit();
    SCOPED_TRACE(hit + " is call " + std::to_string(fault.call) + " of rank " +
                 std::to_string(fault.rank) + ". " + error);
    disk.arm({});
    const double value = saved_value(folder);
    if (error.empty()) {
      EXPECT_TRUE(hit != "pwrite" && hit != "fsync" && hit != "rename") << "It went unnoticed.";
      EXPECT_EQ(value, 2);
    } else {
      EXPECT_TRUE(contains(error, {Path(root).native(), std::strerror(fault.code)}));
      EXPECT_TRUE(value == old || value == 2) << value;
      EXPECT_TRUE(value == 2 || fault.kind == Fault::death || listing(folder) == before);
    }
    for (const double cut : after_power_cuts(disk)) EXPECT_TRUE(cut == old || cut == 2) << cut;
    if (error.empty()) {
      EXPECT_EQ(after_power_cuts(disk), std::set{2.0});
    }

    EXPECT_EQ(try_to_save(folder, 3), "");
    EXPECT_EQ(listing(folder).size(), ranks + 1U);
    for (const double cut : after_power_cuts(disk)) EXPECT_GE(cut, old);
    EXPECT_EQ(after_power_cuts(disk), std::set{3.0});
    return hit;
  }
};

void suffer_everywhere(Fault::Kind kind, int code, bool background = false) {
  std::set<std::string> calls;
  for (const Scenario& scenario : {Scenario{1, false, background}, Scenario{1, true, background},
                                   Scenario{2, false, background}, Scenario{2, true, background}}) {
    if (background && scenario.ranks == 1) continue;
    for (int rank = 0; rank < scenario.ranks; ++rank) {
      for (int call = 0; !testing::Test::HasFailure(); ++call) {
        const std::string hit = scenario.suffer({kind, rank, call, code});
        if (hit.empty()) break;
        calls.insert(hit);
      }
    }
  }
  // A call that escapes the wrappers must not pass for a safe one.
  EXPECT_EQ(calls, (std::set<std::string>{"fallocate", "fstat", "fsync", "mkdir", "open", "pread",
                                          "pwrite", "rename", "unlink"}));
}

TEST(Crash, TheDiskIsFullAtAnyCall) { suffer_everywhere(Fault::refusal, ENOSPC); }
TEST(Crash, AnyCallTakesEffectAndYetFails) { suffer_everywhere(Fault::lie, EIO); }
TEST(Crash, ARankDiesAtAnyCall) { suffer_everywhere(Fault::death, EIO); }
TEST(Crash, AnyCallOfABackgroundSaveFails) { suffer_everywhere(Fault::refusal, EIO, true); }

TEST(Crash, InterruptedAndShortCallsAreRepeated) {
  const Scratch root;
  Disk disk(root, root / "run");
  disk.arm({.kind = Fault::stutter, .code = EINTR});
  save_weights(root / "run", 1, 2);
  EXPECT_EQ(saved_value(root / "run"), 1);
  EXPECT_NE(disk.hit(), "");
}

TEST(Crash, OtherProgramsFilesAreLeftAlone) {
  const Scratch folder;
  for (const char* name : {"model.safetensors", "halfstep-best.safetensors", "notes.draft"}) {
    write_file(folder / name, "mine");
  }
  const std::string theirs = R"({"requires": ["torch", "halfstep"]})";
  write_file(folder / "manifest.json", theirs);
  EXPECT_TRUE(
      contains(error_from<CheckpointError>([&] { save_weights(folder, 1); }), {"not halfstep's"}));
  EXPECT_EQ(read_file(folder / "manifest.json"), theirs);

  remove(folder / "manifest.json");
  save_weights(folder, 1);
  save_weights(folder, 2);
  EXPECT_EQ(listing(folder).size(), 5U);
}

TEST(Background, ASaveTakesEffectThoughNobodyWaits) {
  const Scratch folder;
  run_ranks(2, [&](const Rank& rank) {
    const BackgroundSave pending(folder, Weights(1, rank).contents);
    for (int tries = 0; tries < 60000 && !exists(folder / "manifest.json"); ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_EQ(saved_value(folder), 1);
  });
  run_ranks(2, [&](const Rank& rank) { BackgroundSave(folder, Weights(2, rank).contents); });
  EXPECT_EQ(saved_value(folder), 2);
}

TEST(Background, AnUnfinishedSaveKeepsOthersOutAndItsFailureLasts) {
  const Scratch root;
  const Path folder = root / "run";
  Disk disk(root, folder);
  save_weights(folder, 1);
  disk.arm({Fault::refusal, 1, 0, ENOSPC});
  run_ranks(2, [&](const Rank& rank) {
    BackgroundSave pending(folder, Weights(2, rank).contents);
    while (!pending.done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_TRUE(
        contains(error_from<CheckpointError>([&] { save_weights(folder, 3); }), {"Another save"}));
    for (int again = 0; again < 2; ++again) {
      EXPECT_TRUE(contains(error_from<CheckpointError>([&] { pending.wait(); }), {"On rank 1"}));
    }
    EXPECT_NE(error_from<CheckpointError>([&] { pending.finish(); }), "");
  });
  EXPECT_EQ(saved_value(folder), 1);
}

}  // namespace
}  // namespace halfstep::test
