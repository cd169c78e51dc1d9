#include "offload/state_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "backend/cpu/cpu_backend.h"
#include "core/paths.h"
#include "core/text.h"

namespace halfstep::offload {
namespace {

std::string cause(int code) { return std::generic_category().message(code); }

/// A mapping's offset must be a multiple of the system's page.
std::size_t in_whole_pages(std::size_t bytes) {
  return (bytes / cpu::kLargestPage + 1) * cpu::kLargestPage;
}

}  // namespace

StateFile::StateFile(const std::string& folder) : folder_(local_path(folder)), owner_(getpid()) {
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  // O_TMPFILE would save the moment in which the empty file has a name, but NFS lacks it.
  std::string name = folder_ + "/.halfstep-XXXXXX";
  if (!error) cached_ = mkostemp(name.data(), O_CLOEXEC);
  if (!error && cached_ >= 0) {
    direct_ = open(name.c_str(), O_RDWR | O_CLOEXEC);
    if (direct_ < 0) error.assign(errno, std::generic_category());
    unlink(name.c_str());
  } else if (!error) {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    close(cached_);
    throw ArgumentError(cat("No file for the optimizer's state can be made in '", folder_,
                            "': ", error.message(), "."));
  }
  fcntl(direct_, F_SETFL, O_DIRECT);  // Only a gain: the page cache works too.
}

StateFile::~StateFile() {
  close(direct_);
  close(cached_);
}

void StateFile::check_process() const {
  require<StepError>(getpid() == owner_, "The optimizer's state in '", folder_,
                     "' belongs to the process that this one was forked from.");
}

void StateFile::reserve(std::size_t bytes) {
  check_process();
  const u64 size = used_ + in_whole_pages(bytes);
  if (size <= size_) return;
  int code = EINTR;
  while (code == EINTR)
    code = posix_fallocate(cached_, static_cast<off_t>(size_), static_cast<off_t>(size - size_));
  if (code != 0) {
    std::ignore = ftruncate(cached_, static_cast<off_t>(size_));  // It may have taken a part.
    throw Error(cat("The optimizer's state needs ", in_bytes(size - size_),
                    size_ > 0 ? " more" : "", " in '", folder_, "': ", cause(code), "."));
  }
  size_ = size;
}

std::shared_ptr<void> StateFile::allocate(std::size_t bytes) {
  reserve(bytes);
  const std::size_t length = in_whole_pages(bytes);
  void* start =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, cached_, static_cast<off_t>(used_));
  const int code = errno;
  require<Error>(start != MAP_FAILED, "The optimizer's state in '", folder_,
                 "' cannot be mapped into memory: ", cause(code), ".");
  madvise(start, length, MADV_DONTFORK);
  {
    const std::scoped_lock lock(mutex_);
    mappings_[static_cast<const char*>(start)] = {used_, length};
  }
  used_ += length;
  return {start, [file = shared_from_this()](void* memory) { file->free(memory); }};
}

void StateFile::free(void* start) {
  if (getpid() != owner_) return;  // A child may have other pages at this address.
  const std::scoped_lock lock(mutex_);
  const Mapping mapping = mappings_.extract(static_cast<const char*>(start)).mapped();
  munmap(start, mapping.bytes);
  fallocate(cached_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(mapping.offset),
            static_cast<off_t>(mapping.bytes));
}

std::optional<u64> StateFile::offset_of(const void* address) const {
  const auto* byte = static_cast<const char*>(address);
  const std::scoped_lock lock(mutex_);
  const auto after = mappings_.upper_bound(byte);
  if (after == mappings_.begin()) return std::nullopt;
  const auto& [start, mapping] = *std::prev(after);
  const auto within = static_cast<u64>(byte - start);
  return within < mapping.bytes ? std::optional(mapping.offset + within) : std::nullopt;
}

void StateFile::transfer(u64 offset, std::span<char> memory, bool writes) const {
  while (!memory.empty()) {
    const auto at = static_cast<off_t>(offset);
    const ssize_t done = writes ? pwrite(direct_, memory.data(), memory.size(), at)
                                : pread(direct_, memory.data(), memory.size(), at);
    const int code = errno;
    if (done < 0 && code == EINTR) continue;
    require<Error>(done > 0, "The optimizer's state in '", folder_, "' cannot be ",
                   writes ? "written: " : "read: ", done < 0 ? cause(code) : "the file ends early",
                   ".");
    offset += done;
    memory = memory.subspan(done);
  }
}

void StateFile::read(u64 offset, std::span<char> into) const { transfer(offset, into, false); }
void StateFile::write(u64 offset, std::span<char> from) const { transfer(offset, from, true); }

void StateFile::unmap_pages() const {
  const std::scoped_lock lock(mutex_);
  // The mappings are shared, so what was written stays in the page cache.
  for (const auto& [start, mapping] : mappings_)
    madvise(const_cast<char*>(start), mapping.bytes, MADV_DONTNEED);
}

void StateFile::evict() const {
  unmap_pages();
  const int code = fdatasync(cached_) == 0 ? 0 : errno;
  require<Error>(code == 0, "The optimizer's state in '", folder_,
                 "' cannot be written: ", cause(code), ".");
  posix_fadvise(cached_, 0, 0, POSIX_FADV_DONTNEED);
}

}  // namespace halfstep::offload
