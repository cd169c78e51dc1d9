#include "disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <cstdarg>

namespace halfstep::test {
namespace {

std::mutex disk_mutex;
std::atomic<Disk*> the_disk = nullptr;
std::atomic<Mount*> the_mount = nullptr;
thread_local bool has_opened_folder = false;

void before_call() {
  if (const Mount* mount = the_mount; mount != nullptr && mount->before_each_call)
    mount->before_each_call();
}

int fail_with(int code) {
  errno = code;
  return -1;
}

Path normal(const Path& path) { return (path / "").lexically_normal().parent_path(); }

}  // namespace

Mount::Mount() { the_mount = this; }

Mount::~Mount() { the_mount = nullptr; }

Disk::Disk(Path root, Path folder) : root_(std::move(root)), folder_(std::move(folder)) {
  the_disk = this;
}

Disk::~Disk() { the_disk = nullptr; }

void Disk::arm(const Fault& fault) {
  fault_ = fault;
  calls_ = {};
  hit_.clear();
}

long Disk::on_path(const std::string& call, const Path& path, const std::function<long()>& real,
                   const Path& target) {
  before_call();
  Disk* disk = the_disk;
  if (disk == nullptr) return real();
  const std::scoped_lock lock(disk_mutex);
  const bool watched = path.native().starts_with(disk->root_.native());
  const long result = watched ? disk->pass(call, path, real, target) : real();
  if (call == "open" && result >= 0) disk->open_[static_cast<int>(result)] = watched ? path : "";
  return result;
}

long Disk::on_file(const std::string& call, int file, const std::function<long()>& real) {
  before_call();
  Disk* disk = the_disk;
  if (disk == nullptr) return real();
  const std::scoped_lock lock(disk_mutex);
  const Path& path = disk->open_[file];
  return path.empty() ? real() : disk->pass(call, path, real, {});
}

std::size_t Disk::length(std::size_t wanted) {
  const Disk* disk = the_disk;
  return disk != nullptr && disk->fault_.kind == Fault::stutter ? (wanted + 1) / 2 : wanted;
}

long Disk::pass(const std::string& call, const Path& path, const std::function<long()>& real,
                const Path& target) {
  // Rank 1 touches nothing but its draft.
  const int rank = path.native().ends_with("-1.draft") ? 1 : 0;
  const int number = calls_.at(rank)++;
  bool fails = fault_.kind != Fault::none && rank == fault_.rank &&
               (fault_.kind == Fault::death ? number >= fault_.call : number == fault_.call);
  if (fault_.kind == Fault::stutter) fails = number % 2 == 0 && call != "mkdir" && call != "unlink";
  if (fails && hit_.empty()) hit_ = call;
  if (!fails || (fault_.kind == Fault::lie && call != "open")) {
    const long result = real();
    if (result >= 0) note(call, path, target);
    if (!fails) return result;
  }
  errno = fault_.code;
  return -1;
}

void Disk::note(const std::string& call, const Path& path, const Path& target) {
  const auto node = [this](const Path& name) {
    Node& found = live_[name];
    return found ? found : found = std::make_shared<std::string>();
  };
  if (call == "mkdir") unsynced_.emplace_back(path, node(path));
  if (call == "rename") unsynced_.emplace_back(target, live_[target] = node(path));
  if (call == "unlink" && durable_.contains(path)) unsynced_.emplace_back(path, nullptr);
  if (call != "fsync") return;
  add_power_cuts();
  if (!is_directory(path)) {
    *node(path) = read_file(path);
    return;
  }
  std::erase_if(unsynced_, [&, folder = normal(path)](const auto& change) {
    if (Path(change.first).parent_path() != folder) return false;
    durable_[change.first] = change.second;
    return true;
  });
}

void Disk::add_power_cuts() {
  for (std::size_t kept = 0; kept < std::size_t{1} << unsynced_.size(); ++kept) {
    Names names = durable_;
    for (std::size_t i = 0; i < unsynced_.size(); ++i) {
      if ((kept >> i & 1) != 0) names[unsynced_[i].first] = unsynced_[i].second;
    }
    const Node manifest = names[folder_] ? names[folder_ / "manifest.json"] : nullptr;
    Image image;
    for (const auto& [path, node] : names) {
      const std::string name = path.substr(path.rfind('/') + 1);
      if (!manifest || !node) continue;
      if (node == manifest || manifest->find(name + '"') != std::string::npos) image[name] = *node;
    }
    cuts_.insert(image);
  }
}

std::set<Image> Disk::take_power_cuts() {
  add_power_cuts();
  return std::exchange(cuts_, {});
}

}  // namespace halfstep::test

using namespace halfstep::test;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
extern "C" {

int __real_open(const char*, int, ...);
int __real_flock(int, int);
int __real_stat(const char*, struct stat*);
DIR* __real_opendir(const char*);
int __real_mkdir(const char*, mode_t);
int __real_rename(const char*, const char*);
int __real_unlink(const char*);
int __real_fstat(int, struct stat*);
int __real_fallocate(int, int, off_t, off_t);
ssize_t __real_pread(int, void*, size_t, off_t);
ssize_t __real_pwrite(int, const void*, size_t, off_t);

int __wrap_open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return Disk::on_path("open", path, [&] { return __real_open(path, flags, mode); });
}
// On a mount, each caller stands for another host.
int __wrap_flock(int file, int how) { return the_mount != nullptr ? 0 : __real_flock(file, how); }
DIR* __wrap_opendir(const char* path) {
  has_opened_folder = true;
  return __real_opendir(path);
}
int __wrap_stat(const char* path, struct stat* status) {
  const Mount* mount = the_mount;
  const bool is_fresh = std::exchange(has_opened_folder, false);
  if (mount != nullptr && mount->caches_missing_names && !is_fresh) return fail_with(ENOENT);
  return __real_stat(path, status);
}
int __wrap_mkdir(const char* path, mode_t mode) {
  return Disk::on_path("mkdir", path, [&] { return __real_mkdir(path, mode); });
}
int __wrap_rename(const char* from, const char* to) {
  if (const Mount* mount = the_mount; mount != nullptr && mount->rename_error != 0)
    return fail_with(mount->rename_error);
  return Disk::on_path("rename", from, [&] { return __real_rename(from, to); }, to);
}
int __wrap_unlink(const char* path) {
  return Disk::on_path("unlink", path, [&] { return __real_unlink(path); });
}
int __wrap_fstat(int file, struct stat* status) {
  return Disk::on_file("fstat", file, [&] { return __real_fstat(file, status); });
}
int __wrap_fsync(int file) {
  struct stat status{};
  const Mount* mount = the_mount;
  if (mount != nullptr && mount->folder_sync_error != 0 && __real_fstat(file, &status) == 0 &&
      S_ISDIR(status.st_mode)) {
    return fail_with(mount->folder_sync_error);
  }
  return Disk::on_file("fsync", file, [] { return 0; });
}
int __wrap_fallocate(int file, int mode, off_t at, off_t bytes) {
  return Disk::on_file("fallocate", file, [&] { return __real_fallocate(file, mode, at, bytes); });
}
ssize_t __wrap_pread(int file, void* data, size_t bytes, off_t at) {
  return Disk::on_file("pread", file,
                       [&] { return __real_pread(file, data, Disk::length(bytes), at); });
}
ssize_t __wrap_pwrite(int file, const void* data, size_t bytes, off_t at) {
  return Disk::on_file("pwrite", file,
                       [&] { return __real_pwrite(file, data, Disk::length(bytes), at); });
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
