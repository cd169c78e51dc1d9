// What the tests of checkpoints share.
#pragma once

#include <halfstep/checkpoint.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <set>

#include "checkpoint/safetensors.h"
#include "support/sites.h"

namespace halfstep::test {

using checkpoint::Path;

class Checkpoints : public Threads {};

/// An empty folder, for its lifetime.
class Scratch {
 public:
  Scratch() {
    // Thousands of saves are much faster in memory.
    const Path place = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : testing::TempDir();
    std::string name = place / "halfstep-test-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("Cannot make " + name);
    path_ = std::filesystem::canonical(name);
  }
  ~Scratch() {
    std::error_code ignored;
    remove_all(path_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  operator const Path&() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }

 private:
  Path path_;
};

inline std::string read_file(const Path& path) {
  std::string bytes(file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

inline void write_file(const Path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::set<std::string> listing(const Path& folder) {
  if (!exists(folder)) return {};
  const auto names = checkpoint::names_in(folder);
  return {names.begin(), names.end()};
}

/// One array of a safetensors file.
inline Values array_in(const Path& file, const std::string& key) {
  const std::string bytes = read_file(file);
  const std::size_t start = checkpoint::read_header(*checkpoint::Volume::at(file.parent_path()),
                                                    file.filename(), bytes.size())
                                .size();
  const auto array = checkpoint::parse_header(bytes, bytes.size(), file).arrays.at(key);
  const auto* data = reinterpret_cast<const std::byte*>(bytes.data()) + start + array.offset;
  return decode(array.type.carrier, {data, data + array.bytes()});
}

/// One rank's equal share of two weights, all of whose elements have one value.
struct Weights {
  explicit Weights(double value, const Rank& rank = thread_ranks(1)[0])
      : contents{.has_model = true, .group = rank, .threads = 1} {
    const std::int64_t share = 4 / rank->size();
    for (const char* name : {"a", "b"}) {
      buffers.emplace_back(cpu_target(), DType::float32, Sizes{share}).fill(value);
      Placement placement = slice(4, rank->rank() * share, (rank->rank() + 1) * share);
      placement.name = name;
      contents.tensors.push_back({placement, buffers.back().view()});
    }
  }

  [[nodiscard]] Values values() const {
    return joined(buffers[0].download(), buffers[1].download());
  }

  std::vector<Buffer> buffers;
  Contents contents;
};

inline void save_weights(const Path& folder, double value, int ranks = 1) {
  run_ranks(ranks, [&](const Rank& rank) { save(folder, Weights(value, rank).contents); });
}

/// The value that the saved weights have, or 0 if there is no checkpoint.
inline double saved_value(const Path& folder) {
  if (!exists(folder / "manifest.json")) return 0;
  const Weights weights(kNan);
  load(folder, weights.contents);
  const Values values = weights.values();
  EXPECT_TRUE(same(values, Values(values.size(), values[0])));
  return values[0];
}

}  // namespace halfstep::test
