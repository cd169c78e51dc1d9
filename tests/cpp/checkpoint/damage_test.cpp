// What the readers refuse. A refused load changes nothing, and a refused export leaves nothing.
#include <sys/stat.h>

#include <cstring>

#include "checkpoint/manifest.h"
#include "common.h"

namespace halfstep::test {
namespace {

std::string replaced(std::string text, const std::string& old, const std::string& with) {
  return text.replace(text.find(old), old.size(), with);  // It throws if there is none.
}

class Damage : public testing::Test {
 protected:
  void SetUp() override {
    save_weights(folder, 1, 2);
    look();
  }

  /// The same weights, as version 1 stored them.
  void use_version_1() {
    for (const std::string& name : listing(folder)) remove(folder / name);
    std::filesystem::copy(Path(HALFSTEP_TEST_DATA) / "checkpoint_v1" / "halves", folder);
    look();
    ASSERT_EQ(saved_value(folder), 1);
  }

  void look() {
    manifest = read_file(folder / "manifest.json");
    second = inspect_checkpoint(folder).files.at(1).name;
  }

  /// With no checksum, so that the edit is judged on its own.
  void edit(const std::string& old, const std::string& with) const {
    const std::string checksum = manifest.substr(manifest.find("\"checksum\": ") + 12, 18);
    write_file(folder / "manifest.json", replaced(replaced(manifest, checksum, "null"), old, with));
  }

  void expect_refusal(const std::vector<std::string>& words) const {
    run_ranks(2, [&](const Rank& rank) {
      const Weights weights(5, rank);
      EXPECT_TRUE(
          contains(error_from<CheckpointError>([&] { load(folder, weights.contents); }), words));
      EXPECT_TRUE(same(weights.values(), Values(4, 5)));
    });
    EXPECT_TRUE(contains(error_from<CheckpointError>([&] { verify_checkpoint(folder); }), words));
    const Scratch out;
    EXPECT_TRUE(
        contains(error_from<CheckpointError>([&] { export_model(folder, out / "m"); }), words));
    EXPECT_TRUE(listing(out).empty());
  }

  Scratch folder;
  std::string manifest;
  std::string second;  // Rank 1's file.
};

TEST_F(Damage, ABadFileIsNamed) {
  const std::string sound = read_file(folder / second);
  for (const std::size_t at :
       {std::size_t{0}, std::size_t{7}, std::size_t{40}, std::size_t{4000}, sound.size() - 32,
        sound.size() - 17, sound.size() - 16, sound.size() - 1}) {
    std::string flipped = sound;
    flipped[at] ^= 1;
    write_file(folder / second, flipped);
    expect_refusal({second});
  }
  for (const std::string& bytes : {sound.substr(0, sound.size() - 1), sound + "x", std::string()}) {
    write_file(folder / second, bytes);
    expect_refusal({second, "cut short"});
  }
  const Scratch other;
  save_weights(other, 2, 2);
  rename(other / inspect_checkpoint(other).files[1].name, folder / second);
  expect_refusal({second, "another save"});
  remove(folder / second);
  expect_refusal({second, "No such file"});
  ASSERT_EQ(mkfifo((folder / second).c_str(), 0600), 0);
  expect_refusal({second, "not a plain file"});
}

TEST_F(Damage, NoFlippedBitChangesWhatAManifestSays) {
  for (std::size_t at = 0; at < manifest.size(); ++at) {
    std::string flipped = manifest;
    flipped[at] ^= 1 << at % 8;
    std::string read = manifest;
    error_from<CheckpointError>(
        [&] { read = checkpoint::print_manifest(checkpoint::parse_manifest(flipped, "m")); });
    ASSERT_EQ(read, manifest) << at;
  }
}

TEST_F(Damage, AManifestMustMakeSense) {
  const std::string shape = "\"shape\":[4]";
  const std::vector<std::array<std::string, 3>> cases{
      {"\"format_version\": 2", "\"format_version\": 3", "newer halfstep"},
      {"\"halfstep\"", "\"other\"", "not the manifest"},
      {"\"run\": null", "\"run\": " + std::string(100000, '['), "nests more than 16"},
      {"\"run\": null", std::string("\0", 1), "zero byte"},
      {second, "../" + second, "in the folder itself"},
      {second, (folder / second).native(), "in the folder itself"},
      {second, "a\\u0000.safetensors", "in the folder itself"},
      {second, "..", "in the folder itself"},
      {"-1.safetensors", "-0.safetensors", "listed once"},
      {"\"name\":\"b\"", "\"name\":\"a\"", "only one of its name"},
      {"\"name\":\"b\"", "\"name\":\"" + std::string(4097, 'b') + "\"", "4096 bytes"},
      {"\"bytes\":4128", "\"bytes\":15", "was saved with 15"},
      {"\"rank\":1", "\"rank\":2", "from 0 to 1"},
      {"\"pieces\":2", "\"pieces\":3", "lists 3 pieces"},
      {"\"name\":\"b\"", "\"name\":\"c\"", "no tensor that the manifest lists"},
      {shape, "\"shape\":[3]", "lie inside"},
      {shape, "\"shape\":[4],\"complex\":true", "pairs"},
      {shape, "\"shape\":[-4]", "whole number"},
      {shape, "\"shape\":[4294967296,4294967296]", "2^48"},
      {"\"name\":\"value\"", "\"name\":\"master\"", "a value, or"},
      {"\"dtype\":\"F32\"", "\"dtype\":\"F33\"", "no known type"},
  };
  for (const auto& [old, with, words] : cases) {
    edit(old, with);
    expect_refusal({words});
  }
  write_file(folder / "manifest.json", replaced(manifest, "\"ranks\": 2", "\"ranks\": 3"));
  expect_refusal({"checksum"});
  resize_file(folder / "manifest.json", checkpoint::kMostManifestBytes + 1);
  expect_refusal({"at most 536870912"});
}

TEST_F(Damage, PiecesMustMakeTheTensor) {
  edit("\"shape\":[4]", "\"shape\":[5]");
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { verify_checkpoint(folder); }),
                       {"as large together"}));
}

TEST_F(Damage, AManifestOfVersion1MustMakeSense) {
  use_version_1();
  const std::string half = "[[[2,4]]]";
  const std::vector<std::array<std::string, 3>> cases{
      {"adamw", "adagrad", "no rule 'adagrad'"},
      {"\"file\":1", "\"file\":2", "from 0 to 1"},
      {"\"file\":1", "\"file\":0", "only one with its file and id"},
      {"\"file\":1,\"id\":0", "\"file\":1,\"id\":9", "lacks 'a:value:9'"},
      {half, "[[[2,5]]]", "lie inside"},
      {half, "[[[2,18446744073709551615]]]", "whole number"},
      {half, "[[[2,2]]]", "at least one element"},
      {half, "[[[1,3]]]", "overlap"},
      {"81e9", "81e8", "do not match its fingerprint"},
  };
  for (const auto& [old, with, words] : cases) {
    edit(old, with);
    expect_refusal({words});
  }
  // Pieces that changed places.
  edit(R"([[[0,2]]]},{"file":1,"id":0,"indices":[[[2,4]]])",
       R"([[[2,4]]]},{"file":1,"id":0,"indices":[[[0,2]]])");
  run_ranks(2, [&](const Rank& rank) {
    const auto call = [&] { load(folder, Weights(5, rank).contents); };
    EXPECT_TRUE(contains(error_from<CheckpointError>(call), {"'a'", "fingerprint"}));
  });
}

TEST_F(Damage, AManifestThatAnEditorSavedStillLoads) {
  std::string text = "\xEF\xBB\xBF";
  for (const char c : replaced(replaced(manifest, "\"ranks\": 2,", ""), "{", "{\"ranks\": 2,")) {
    text += c == '\n' ? std::string("\r\n\t") : std::string(1, c);
  }
  write_file(folder / "manifest.json", text);
  EXPECT_EQ(saved_value(folder), 1);
}

TEST_F(Damage, OneErrorListsAllThatDoesNotMatch) {
  Weights weights(5);
  weights.contents.tensors[0].placement.name = "c";
  weights.contents.tensors[1].placement = {"b", Sizes{2, 2}};
  EXPECT_TRUE(contains(error_from<CheckpointError>([&] { load(folder, weights.contents); }),
                       {"checkpoint: 'c'", "Only in the checkpoint: 'a'", "F32 [2, 2] here"}));
  weights.contents.tensors[1].placement = {"b"};
  EXPECT_TRUE(contains(load(folder, weights.contents, {.strict = false}).unmatched, {"'c'"}));
  EXPECT_EQ(weights.values(), (Values{5, 5, 5, 5, 1, 1, 1, 1}));
}

TEST_F(Damage, ARankThatRefusesOrRunsOutOfMemoryStopsAll) {
  for (const bool memory : {false, true}) {
    run_ranks(2, [&](const Rank& rank) {
      const Weights weights(5, rank);
      const auto accept = [&](const Loaded& /*loaded*/) {
        if (rank->rank() == 0) return;
        memory ? throw std::bad_alloc() : throw ArgumentError("No.");
      };
      EXPECT_TRUE(
          contains(error_from<Error>([&] { load(folder, weights.contents, {.accept = accept}); }),
                   {"On rank 1", memory ? "memory" : "No."}));
      EXPECT_TRUE(same(weights.values(), Values(4, 5)));
    });
  }
}

TEST_F(Damage, AnExportSparesTheCheckpoint) {
  for (const std::string& name : listing(folder)) {
    EXPECT_TRUE(contains(error_from<ArgumentError>([&] { export_model(folder, folder / name); }),
                         {"part of the checkpoint"}));
  }
  Sizes heard;
  verify_checkpoint(folder, [&](i64 done, i64 total) { heard.insert(heard.end(), {done, total}); });
  EXPECT_EQ(heard, (Sizes{16, 32, 32, 32}));
}

TEST(Header, ItsArraysMustFillTheFileEachByteOnce) {
  const auto refusal = [](std::string json, u64 data, u64 length = 256) {
    json.resize(256, ' ');
    json.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
    return error_from<CheckpointError>(
        [&] { checkpoint::parse_header(json, json.size() + data, "f"); });
  };
  const std::string sound = R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},)"
                            R"("b":{"dtype":"F16","shape":[4],"data_offsets":[8,16]}})";
  EXPECT_EQ(refusal(sound, 16), "");
  EXPECT_TRUE(contains(refusal(sound, 15), {"describes 280"}));
  EXPECT_TRUE(contains(refusal(sound, 17), {"describes 280"}));
  EXPECT_TRUE(contains(refusal(sound, 16, ~u64{0}), {"must fit the file"}));
  const std::vector<std::array<std::string, 3>> cases{
      {"[8,16]", "[4,12]", "overlaps"},
      {"[8,16]", "[10,18]", "follows a gap"},
      {"[8,16]", "[9,17]", "aligned"},
      {"[8,16]", "[16,8]", "as far apart"},
      {"[8,16]", "[18446744073709551608,0]", "whole number"},
      {"[4]", "[4611686018427387904,4]", "2^48"},
      {sound, "[]", "an object"},
  };
  for (const auto& [old, with, words] : cases) {
    EXPECT_TRUE(contains(refusal(replaced(sound, old, with), 16), {words}));
  }
}

}  // namespace
}  // namespace halfstep::test
