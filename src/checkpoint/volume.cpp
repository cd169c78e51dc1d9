#include "checkpoint/volume.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "core/paths.h"
#include "core/text.h"

namespace halfstep::checkpoint {
namespace {

class MountedVolume final : public Volume {
 public:
  // The working folder may change.
  explicit MountedVolume(const Path& folder) : Volume(absolute(Path(local_path(folder)))) {}

  [[nodiscard]] bool is_mounted() const override { return true; }
  [[nodiscard]] std::optional<u64> size(const std::string& name) const override {
    return size_of_file(path(name));
  }
  [[nodiscard]] std::vector<std::string> names() const override {
    std::error_code error;
    return exists(Path(folder()), error) || error ? names_in(folder()) : std::vector<std::string>{};
  }
  [[nodiscard]] std::size_t count_present(std::span<const StoreEntry> files) const override {
    const auto is_there = [this](const StoreEntry& file) { return size(file.name) == file.bytes; };
    return std::ranges::find_if_not(files, is_there) - files.begin();
  }
  [[nodiscard]] std::vector<std::string> read(const std::string& name,
                                              std::span<const ByteRange> ranges) const override {
    const Descriptor file = open_to_read(path(name));
    std::vector<std::string> texts;
    for (const auto& [offset, bytes] : ranges) texts.push_back(file.read(offset, bytes));
    return texts;
  }

  [[nodiscard]] std::shared_ptr<void> lock() const override {
    make_folder(folder());
    // The caller, or a killed save, may have made the folder a moment ago.
    if (::access(path("..").c_str(), R_OK) == 0 && !size("manifest.json")) sync_folder(path(".."));
    auto opened = std::make_shared<Descriptor>(folder(), O_RDONLY | O_DIRECTORY);
    require<CheckpointError>(
        ::flock(opened->number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
        "Another save is writing to '", folder(), "'.");
    // A forked child, such as a data loader's, may still have the folder open.
    return {opened.get(), [opened](void* /*file*/) { ::flock(opened->number(), LOCK_UN); }};
  }
  [[nodiscard]] std::unique_ptr<Output> create(const std::string& name, const std::string& draft,
                                               u64 bytes) const override {
    return std::make_unique<NewFile>(path(name), path(draft), bytes);
  }
  void rename(const std::string& from, const std::string& to) const override {
    rename_file(path(from), path(to));
  }
  bool remove(const std::string& name) const override { return remove_file(path(name)); }
  void sync() const override { sync_folder(folder()); }
};

template <class Call>
auto request(const char* verb, const std::string& path, const Call& call) {
  try {
    return call();
  } catch (const std::exception& error) {
    throw CheckpointError(cat("Cannot ", verb, " '", path, "': ", error.what()));
  }
}

/// Takes the bytes only in their order.
class UploadedFile final : public Output {
 public:
  UploadedFile(Store& store, std::string path, u64 bytes)
      : path_(std::move(path)),
        upload_(request("create", path_, [&] { return store.create(path_, bytes); })) {}

  void write(u64 /*offset*/, const void* data, std::size_t bytes) const override {
    request("write", path_, [&] { upload_->write({static_cast<const char*>(data), bytes}); });
  }
  void publish() override {
    request("write", path_, [&] { upload_->finish(); });
  }

 private:
  std::string path_;
  std::unique_ptr<Upload> upload_;
};

class StoreVolume final : public Volume {
 public:
  StoreVolume(const Path& folder, std::shared_ptr<Store> store)
      : Volume(folder), store_(std::move(store)) {}

  [[nodiscard]] bool is_mounted() const override { return false; }
  [[nodiscard]] std::optional<u64> size(const std::string& name) const override {
    return request("examine", path(name), [&] { return store_->size(path(name)); });
  }
  [[nodiscard]] std::vector<std::string> names() const override {
    std::vector<std::string> names;
    for (StoreEntry& entry : list()) names.push_back(std::move(entry.name));
    return names;
  }
  [[nodiscard]] std::size_t count_present(std::span<const StoreEntry> files) const override {
    std::map<std::string, u64> sizes;
    for (StoreEntry& entry : list()) sizes[std::move(entry.name)] = entry.bytes;
    const auto is_there = [&](const StoreEntry& file) { return sizes[file.name] == file.bytes; };
    return std::ranges::find_if_not(files, is_there) - files.begin();
  }
  [[nodiscard]] std::vector<std::string> read(const std::string& name,
                                              std::span<const ByteRange> ranges) const override {
    auto texts = request("read", path(name), [&] { return store_->read(path(name), ranges); });
    require<CheckpointError>(
        std::ranges::equal(texts, ranges, {}, &std::string::size, &ByteRange::bytes), "'",
        path(name), "' is cut short, or the store does not give ranges of a file.");
    return texts;
  }

  [[nodiscard]] std::shared_ptr<void> lock() const override { return {}; }
  [[nodiscard]] std::unique_ptr<Output> create(const std::string& name,
                                               const std::string& /*draft*/,
                                               u64 bytes) const override {
    return std::make_unique<UploadedFile>(*store_, path(name), bytes);
  }
  void rename(const std::string& from, const std::string& to) const override {
    request("rename a draft to", path(to), [&] { store_->rename(path(from), path(to)); });
  }
  bool remove(const std::string& name) const override {
    request("remove", path(name), [&] { store_->remove(path(name)); });
    return false;
  }
  void sync() const override {}

 private:
  [[nodiscard]] std::vector<StoreEntry> list() const {
    return request("list", folder(), [&] { return store_->list(folder()); });
  }

  std::shared_ptr<Store> store_;
};

}  // namespace

std::shared_ptr<const Volume> Volume::at(const Path& folder, std::shared_ptr<Store> store) {
  require(!folder.empty(), "A checkpoint needs a path.");
  if (store) return std::make_shared<StoreVolume>(folder, std::move(store));
  return std::make_shared<MountedVolume>(folder);
}

std::string Volume::path(std::string_view name) const {
  return cat(folder_, folder_.ends_with('/') ? "" : "/", name);
}

}  // namespace halfstep::checkpoint
