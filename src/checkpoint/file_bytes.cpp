#include "checkpoint/file_bytes.h"

#include <algorithm>
#include <ranges>

#include "checkpoint/pieces.h"
#include "core/text.h"

namespace halfstep::checkpoint {
namespace {

constexpr u64 kRequestBytes = u64{4} << 20;
// The requests of one call go out together, and are in memory together.
constexpr u64 kCallBytes = u64{32} << 20;
constexpr std::size_t kCallRequests = 64;

std::vector<MappedRange> joined(std::vector<ByteRange> ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  std::vector<MappedRange> all;
  for (const auto& [offset, bytes] : ranges) {
    if (all.empty() || offset > all.back().end) all.push_back({offset, offset});
    all.back().end = std::max(all.back().end, offset + bytes);
  }
  return all;
}

/// The first place from `end` on at which a range's elements are aligned as in its file.
u64 place_after(u64 end, const MappedRange& range) { return end + (range.begin - end) % 64; }

/// Copies the ranges of one file, each to its `place_after` the one before. Returns their end.
u64 copy_ranges(const Volume& volume, const std::string& name, std::span<const MappedRange> ranges,
                const TemporaryFile& to, u64 end) {
  std::vector<ByteRange> requests;
  std::vector<u64> places;
  u64 bytes = 0;
  const auto send = [&] {
    if (requests.empty()) return;
    const auto texts = volume.read(name, requests);
    for (std::size_t i = 0; i < texts.size(); ++i) to.write(places[i], texts[i]);
    requests.clear();
    places.clear();
    bytes = 0;
  };
  for (const MappedRange& range : ranges) {
    end = place_after(end, range);
    for (u64 at = range.begin; at < range.end; at += kRequestBytes) {
      requests.push_back({at, std::min(kRequestBytes, range.end - at)});
      places.push_back(end);
      end += requests.back().bytes;
      bytes += requests.back().bytes;
      if (bytes >= kCallBytes || requests.size() >= kCallRequests) send();
    }
  }
  send();
  return end;
}

}  // namespace

void FileBytes::want(std::size_t file, ByteRange range) {
  if (needs_download() && range.bytes > 0 && find(file, range) == nullptr)
    wanted_[file].push_back(range);
}

void FileBytes::download() {
  if (wanted_.empty()) return;
  Source source;
  u64 end = 0;
  for (auto& [file, ranges] : std::exchange(wanted_, {})) {
    for (const MappedRange& range : source.ranges[file] = joined(std::move(ranges))) {
      end = place_after(end, range) + range.end - range.begin;
    }
  }
  const TemporaryFile copy(end);
  end = 0;
  for (const auto& [file, ranges] : source.ranges) {
    end = copy_ranges(volume_, manifest_.files[file].name, ranges, copy, end);
  }
  source.mapping = std::make_unique<MappedFile>(copy.descriptor());
  end = 0;
  for (auto& [file, ranges] : source.ranges) {
    for (MappedRange& range : ranges) {
      end = place_after(end, range);
      range.mapping = source.mapping.get();
      range.data = range.mapping->data() + end;
      end += range.end - range.begin;
    }
  }
  downloads_.push_back(std::move(source));
}

const MappedRange* FileBytes::find(std::size_t file, ByteRange range) const {
  // The latest first: a range is fetched again only to be verified as part of its whole piece.
  for (const Source& source : std::views::reverse(downloads_)) {
    const auto ranges = source.ranges.find(file);
    if (ranges == source.ranges.end()) continue;
    const auto found =
        std::ranges::upper_bound(ranges->second, range.offset, {}, &MappedRange::end);
    if (found != ranges->second.end() && found->holds(range)) return &*found;
  }
  return nullptr;
}

MappedRange FileBytes::around(std::size_t file, ByteRange range) {
  const StoredFile& stored = manifest_.files[file];
  if (needs_download()) {
    const MappedRange* found = find(file, range);
    if (found == nullptr)
      throw CheckpointError(cat("A range of '", stored.name, "' was not fetched."));
    return *found;
  }
  std::unique_ptr<MappedFile>& mapping = mounted_[file];
  if (!mapping) {
    check_size(volume_, stored);
    mapping = std::make_unique<MappedFile>(open_to_read(volume_.path(stored.name)));
  }
  return {0, stored.bytes, mapping->data(), mapping.get()};
}

}  // namespace halfstep::checkpoint
