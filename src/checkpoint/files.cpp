#include "checkpoint/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "core/text.h"

namespace halfstep::checkpoint {
namespace {

constexpr int kPopulateRead = 22;     // MADV_POPULATE_READ, which older headers lack.
constexpr std::size_t kPage = 65536;  // A multiple of every page size; a fault maps this much.

[[noreturn]] void fail(const char* verb, const Path& path, int code = errno) {
  // Mounts of object stores refuse renames, writes out of order or maps in these ways.
  const bool lacks_call = code == ENOSYS || code == ENOTSUP || code == EPERM || code == EXDEV ||
                          code == EINVAL || code == ESPIPE || code == ENODEV;
  throw CheckpointError(
      cat("Cannot ", verb, " '", path.native(), "': ", std::generic_category().message(code), ".",
          lacks_call ? " If this is a mounted object store, give its URL, such as s3://bucket/run."
                     : ""));
}

/// An NFS client remembers that a name was missing until it next opens the folder.
void forget_missing_names(const Path& file) {
  Path folder;
  for (const Path& name : file.parent_path()) {
    if (DIR* opened = ::opendir((folder /= name).c_str())) ::closedir(opened);
  }
}

Path temporary_name() {
  std::error_code error;
  const Path folder = std::filesystem::temp_directory_path(error);
  if (error) fail("use the folder for temporary files,", "TMPDIR", error.value());
  return folder / cat("halfstep-download-", std::random_device()());
}

/// Repeats a call that a signal has cut short.
template <class Call>
auto checked(const char* verb, const Path& path, Call call) {
  while (true) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) fail(verb, path);
  }
}

}  // namespace

Descriptor::Descriptor(Path path, int flags, unsigned mode)
    : path_(std::move(path)),
      number_(checked((flags & O_CREAT) != 0 ? "create" : "open", path_,
                      [&] { return ::open(path_.c_str(), flags | O_CLOEXEC, mode); })) {}

Descriptor::~Descriptor() { ::close(number_); }

u64 Descriptor::size() const {
  struct stat status{};
  checked("examine", path_, [&] { return ::fstat(number_, &status); });
  require<CheckpointError>(S_ISREG(status.st_mode), "'", path_.native(), "' is not a plain file.");
  return status.st_size;
}

std::string Descriptor::read(u64 offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  for (std::size_t done = 0; done < bytes;) {
    const auto got = checked("read", path_, [&] {
      return ::pread(number_, &text[done], bytes - done, static_cast<off_t>(offset + done));
    });
    require<CheckpointError>(got > 0, "'", path_.native(), "' is cut short.");
    done += got;
  }
  return text;
}

void Descriptor::write(u64 offset, const void* data, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    done += checked("write", path_, [&] {
      return ::pwrite(number_, static_cast<const char*>(data) + done, bytes - done,
                      static_cast<off_t>(offset + done));
    });
  }
}

void Descriptor::reserve(u64 bytes) const {
  if (::fallocate(number_, 0, 0, static_cast<off_t>(bytes)) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    fail("write", path_);
  }
}

// Opening a pipe would otherwise wait for its other end.
Descriptor open_to_read(const Path& path) { return {path, O_RDONLY | O_NONBLOCK}; }

NewFile::NewFile(Path path, Path draft, u64 bytes)
    : path_(std::move(path)), draft_(std::move(draft), O_WRONLY | O_CREAT | O_EXCL) {
  try {
    draft_.reserve(bytes);
  } catch (const CheckpointError&) {
    try_remove(draft_.path());
    throw;
  }
}

NewFile::~NewFile() {
  if (!published_) try_remove(draft_.path());
}

void NewFile::write(u64 offset, const void* data, std::size_t bytes) const {
  draft_.write(offset, data, bytes);
  // The disk can start on the whole pages now. Errors show in `publish`.
  const u64 begin = (offset + kPage - 1) / kPage * kPage;
  const u64 end = (offset + bytes) / kPage * kPage;
  if (begin < end) {
    ::sync_file_range(draft_.number(), static_cast<off_t>(begin), static_cast<off_t>(end - begin),
                      SYNC_FILE_RANGE_WRITE);
  }
}

void NewFile::publish() {
  checked("write", draft_.path(), [&] { return ::fsync(draft_.number()); });
  rename_file(draft_.path(), path_);
  published_ = true;
}

TemporaryFile::TemporaryFile(u64 bytes) : file_(temporary_name(), O_RDWR | O_CREAT | O_EXCL, 0600) {
  try_remove(file_.path());
  file_.reserve(bytes);
}

MappedFile::MappedFile(const Descriptor& file) : path_(file.path()), bytes_(file.size()) {
  void* start = ::mmap(nullptr, bytes_, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) fail("map", path_);
  data_ = static_cast<char*>(start);
}

MappedFile::~MappedFile() { ::munmap(data_, bytes_); }

void MappedFile::fetch(const char* begin, const char* end) const {
  char* start = data_ + (begin - data_) / kPage * kPage;
  // Linux before 5.14 does not know the advice.
  if (::madvise(start, end - start, kPopulateRead) != 0 && errno == EFAULT)
    fail("read", path_, EIO);
}

void MappedFile::drop(const char* begin, const char* end) const {
  const std::size_t first = (begin - data_) / kPage * kPage;
  const std::size_t last = smaller((end - data_ + kPage - 1) / kPage * kPage, bytes_);
  ::madvise(data_ + first, last - first, MADV_DONTNEED);
}

bool would_replace_data(const Path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return false;  // The write will name any other trouble.
  require(!S_ISLNK(status.st_mode), "'", path.native(), "' is a link, which would be replaced. ",
          "Name the file that it points to, or remove it.");
  require(S_ISREG(status.st_mode), "'", path.native(), "' is not a regular file. Name another.");
  return status.st_size > 0;
}

void make_folder(const Path& folder) {
  std::error_code ignored;
  if (is_directory(folder, ignored)) return;
  const Path parent = folder.has_parent_path() ? folder.parent_path() : ".";
  if (parent != folder) make_folder(parent);  // The working folder may be closed to this user.
  if (::mkdir(folder.c_str(), 0777) != 0) {
    const int code = errno;
    forget_missing_names(folder);
    if (!is_directory(folder, ignored)) fail("make the folder", folder, code);
  }
  sync_folder(parent);
}

void sync_folder(const Path& folder) {
  const Descriptor opened(folder, O_RDONLY | O_DIRECTORY);
  // Some network file systems cannot sync a folder, and have no need to.
  checked("write", folder, [&] {
    const bool done = ::fsync(opened.number()) == 0;
    return done || errno == EINVAL || errno == ENOTSUP || errno == ENOSYS ? 0 : -1;
  });
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error)) {
    names.push_back(next->path().filename());
  }
  if (error) fail("list", folder, error.value());
  return names;
}

std::optional<u64> size_of_file(const Path& file) {
  struct stat status{};
  const auto exists = [&] { return ::stat(file.c_str(), &status) == 0; };
  if (!exists() && (forget_missing_names(file), !exists())) {
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    fail("examine", file);
  }
  require<CheckpointError>(S_ISREG(status.st_mode), "'", file.native(), "' is not a plain file.");
  return status.st_size;
}

void rename_file(const Path& from, const Path& to) {
  checked("rename a draft to", to, [&] { return ::rename(from.c_str(), to.c_str()); });
}

bool remove_file(const Path& file) {
  return checked("remove", file, [&] {
           return ::unlink(file.c_str()) == 0 ? 1 : errno == ENOENT ? 0 : -1;
         }) == 1;
}

void try_remove(const Path& file) { ::unlink(file.c_str()); }

}  // namespace halfstep::checkpoint
