#include "core/paths.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <vector>

#include "core/text.h"

namespace halfstep {
namespace {

/// The home folder of `user`, or of this process's user if that is empty. Empty if unknown.
std::string home_of(const std::string& user) {
  const char* own = user.empty() ? std::getenv("HOME") : nullptr;
  if (own != nullptr && *own != '\0') return own;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> texts(1 << 16);
  if (user.empty()) {
    ::getpwuid_r(::getuid(), &entry, texts.data(), texts.size(), &found);
  } else {
    ::getpwnam_r(user.c_str(), &entry, texts.data(), texts.size(), &found);
  }
  return found == nullptr ? "" : found->pw_dir;
}

}  // namespace

std::string local_path(const std::string& path) {
  const std::string first = path.substr(0, path.find('/'));
  const std::string rest = path.substr(first.size());
  // One slash is enough, since Python's pathlib turns "s3://bucket" into "s3:/bucket".
  require(
      !first.ends_with(':') || rest.empty(), "'", path, "' is a URL. Give a local or mounted ",
      "path: only Python's save, load and Checkpoints take a URL, as a str. For a folder named '",
      first, "', start the path with './'.");
  if (!first.starts_with('~')) return path;
  const std::string home = home_of(first.substr(1));
  require(!home.empty(), "'", path, "' starts with '", first, "', and no such home folder is ",
          "known. For a file or folder of that name, start the path with './'.");
  return home + rest;
}

}  // namespace halfstep
