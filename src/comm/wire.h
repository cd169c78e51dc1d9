// Numbers and texts as bytes, for messages between ranks of the same build.
#pragma once

#include <string>
#include <string_view>

#include "core/portable.h"
#include "core/text.h"

namespace halfstep {

class Writer {
 public:
  /// Seven bits to a byte, since most numbers are small.
  void number(i64 value) {
    auto rest = static_cast<u64>(value);
    for (; rest >= 0x80; rest >>= 7) bytes_ += static_cast<char>(rest | 0x80);
    bytes_ += static_cast<char>(rest);
  }
  void flag(bool value) { number(value ? 1 : 0); }
  void text(std::string_view value) {
    number(std::ssize(value));
    bytes_ += value;
  }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  i64 number() {
    u64 value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<unsigned char>(take(1)[0]);
      value |= u64{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    return static_cast<i64>(value);
  }
  bool flag() { return number() != 0; }
  std::string_view text() { return take(static_cast<std::size_t>(number())); }
  [[nodiscard]] bool done() const { return rest_.empty(); }

 private:
  std::string_view take(std::size_t count) {
    require<CommunicationError>(count <= rest_.size(), "A message from another rank makes no ",
                                "sense. Do all ranks make the same calls, with one version?");
    const auto taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

/// FNV-1a. Unlike std::hash, it is the same on every machine.
inline u64 hash_of(std::string_view bytes) {
  u64 hash = 0xCBF29CE484222325U;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3U;
  return hash ^ (hash >> 32);
}

/// The rank that collects what all ranks know of a name, so that no rank collects all names.
inline std::size_t coordinator_of(std::string_view name, std::size_t ranks) {
  return hash_of(name) % ranks;
}

}  // namespace halfstep
