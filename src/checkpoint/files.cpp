#include "checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>

#include "core/text.h"

namespace halfstep::checkpoint {
namespace {

constexpr int kPopulateRead = 22;     // MADV_POPULATE_READ, which older headers lack.
constexpr std::size_t kPage = 65536;  // A multiple of every page size; a fault maps this much.

[[noreturn]] void fail(const char* verb, const Path& path, int code = errno) {
  throw CheckpointError(
      cat("Cannot ", verb, " '", path.native(), "': ", std::generic_category().message(code), "."));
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

Descriptor::Descriptor(Path path, int flags)
    : path_(std::move(path)),
      number_(checked((flags & O_CREAT) != 0 ? "create" : "open", path_,
                      [&] { return ::open(path_.c_str(), flags | O_CLOEXEC, 0666); })) {}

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

// Opening a pipe would otherwise wait for its other end.
Descriptor open_to_read(const Path& path) { return {path, O_RDONLY | O_NONBLOCK}; }

NewFile::NewFile(Path path, Path draft, u64 bytes)
    : path_(std::move(path)), draft_(std::move(draft), O_WRONLY | O_CREAT | O_EXCL) {
  // Preallocate, so that a full disk shows at once. Not every file system supports it.
  if (::fallocate(draft_.number(), 0, 0, static_cast<off_t>(bytes)) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    const int code = errno;
    try_remove(draft_.path());
    fail("write", draft_.path(), code);
  }
}

NewFile::~NewFile() {
  if (!published_) try_remove(draft_.path());
}

void NewFile::write(u64 offset, const void* data, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    done += checked("write", draft_.path(), [&] {
      return ::pwrite(draft_.number(), static_cast<const char*>(data) + done, bytes - done,
                      static_cast<off_t>(offset + done));
    });
  }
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
  checked("create", path_, [&] { return ::rename(draft_.path().c_str(), path_.c_str()); });
  published_ = true;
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
    if (!is_directory(folder, ignored)) fail("make the folder", folder, code);
  }
  sync_folder(parent);
}

void sync_folder(const Path& folder) {
  const Descriptor opened(folder, O_RDONLY | O_DIRECTORY);
  // Some network file systems cannot sync a folder, and have no need to.
  checked("write", folder,
          [&] { return ::fsync(opened.number()) == 0 || errno == EINVAL ? 0 : -1; });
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

void remove_file(const Path& file) {
  checked("remove", file, [&] { return ::unlink(file.c_str()) == 0 || errno == ENOENT ? 0 : -1; });
}

void try_remove(const Path& file) { ::unlink(file.c_str()); }

}  // namespace halfstep::checkpoint
