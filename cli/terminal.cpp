#include "terminal.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "core/text.h"

namespace halfstep::cli {
namespace {

volatile std::sig_atomic_t caught = 0;

void note_signal(int signal) {
  caught = signal;
  std::signal(signal, SIG_DFL);  // A second signal ends the program at once.
}

}  // namespace

std::string table(const std::vector<std::vector<std::string>>& rows) {
  constexpr std::size_t kWidest = 80;
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t c = 0; c < row.size(); ++c) {
      widths[c] = std::max(widths[c], std::min(printable(row[c]).size(), kWidest));
    }
  }
  std::string text;
  for (const auto& row : rows) {
    for (std::size_t c = 0; c < row.size(); ++c) {
      std::string cell = printable(row[c]);
      if (c + 1 < row.size()) cell.resize(std::max(cell.size(), widths[c]) + 2, ' ');
      text += cell;
    }
    text += '\n';
  }
  return text;
}

Meter::Meter(std::string verb)
    : verb_(std::move(verb)),
      next_(std::chrono::steady_clock::now() + std::chrono::seconds(1)),
      on_terminal_(isatty(STDERR_FILENO) != 0) {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, note_signal);
}

Meter::~Meter() {
  if (shown_ && on_terminal_) std::fputs("\r\033[K", stderr);
}

void Meter::operator()(std::uint64_t done, std::uint64_t total) {
  if (caught != 0) throw Interrupted(caught);
  const auto now = std::chrono::steady_clock::now();
  if (now < next_ || total == 0) return;
  next_ = now + std::chrono::milliseconds(on_terminal_ ? 200 : 5000);
  shown_ = true;
  const double share = static_cast<double>(done) / static_cast<double>(total);
  const std::string line = cat(verb_, ": ", fixed(100 * share, 0), " %");
  std::fputs((on_terminal_ ? "\r" + line : line + "\n").c_str(), stderr);
}

}  // namespace halfstep::cli
