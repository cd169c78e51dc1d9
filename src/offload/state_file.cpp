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

bool StateFile::punch_hole(u64 offset, std::size_t length) const {
  return fallocate(cached_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                   static_cast<off_t>(length)) == 0;
}

u64 StateFile::make_room(std::size_t length) {
  check_process();
  u64 offset = 0;
  {
    const std::scoped_lock lock(mutex_);
    std::map<u64, std::size_t> taken;
    for (const auto& [start, mapping] : mappings_) taken[mapping.offset] = mapping.bytes;
    for (auto next = taken.begin(); next != taken.end() && next->first - offset < length; ++next)
      offset = next->first + next->second;
  }
  const u64 stale_end = smaller<u64>(offset + length, used_);
  if (offset < stale_end && !punch_hole(offset, stale_end - offset)) {  // As on NFS 3.
    constexpr std::size_t kZeros = std::size_t{8} << 20;
    const auto zeros = cpu::allocate_unshared(kZeros, 1);
    for (u64 at = offset; at < stale_end; at += kZeros)
      write(at, {static_cast<char*>(zeros.get()), smaller<u64>(kZeros, stale_end - at)});
  }
  int code = EINTR;
  while (code == EINTR)
    code = posix_fallocate(cached_, static_cast<off_t>(offset), static_cast<off_t>(length));
  if (code != 0) {
    std::ignore = ftruncate(cached_, static_cast<off_t>(size_));  // It may have taken a part.
    throw Error(cat("The optimizer's state needs ", in_bytes(length), offset > 0 ? " more" : "",
                    " in '", folder_, "': ", cause(code), "."));
  }
  size_ = larger<u64>(size_, offset + length);
  return offset;
}

void StateFile::reserve(std::size_t bytes) { make_room(in_whole_pages(bytes)); }

std::shared_ptr<void> StateFile::allocate(std::size_t bytes) {
  const std::size_t length = in_whole_pages(bytes);
  const u64 offset = make_room(length);
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, cached_,
                     static_cast<off_t>(offset));
  const int code = errno;
  require<Error>(start != MAP_FAILED, "The optimizer's state in '", folder_,
                 "' cannot be mapped into memory: ", cause(code), ".");
  madvise(start, length, MADV_DONTFORK);
  {
    const std::scoped_lock lock(mutex_);
    mappings_[static_cast<const char*>(start)] = {offset, length};
  }
  used_ = larger<u64>(used_, offset + length);
  return {start, [file = shared_from_this()](void* memory) { file->free(memory); }};
}

void StateFile::free(void* start) {
  if (getpid() != owner_) return;  // A child may have other pages at this address.
  const std::scoped_lock lock(mutex_);
  const Mapping mapping = mappings_.extract(static_cast<const char*>(start)).mapped();
  munmap(start, mapping.bytes);
  std::ignore = punch_hole(mapping.offset, mapping.bytes);  // Else the range waits for reuse.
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
