#include "operation.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <list>
#include <thread>

#include "../call.h"
#include "../regions.h"
#include "mailbox.h"

namespace emulator::nccl {
namespace {

/// The files of one link's two messages.
struct Route {
  std::string out, in;
};

struct Progress {
  Operation operation;
  std::map<int, Route> routes{};  // Empty until the messages are numbered.
  bool posted = false;
  Point point{};
};

void number_messages(Progress& progress) {
  static auto& counts = *new std::map<std::string, std::int64_t>;
  const Comm& comm = *progress.operation.comm;
  const std::filesystem::path folder = std::filesystem::path(comm.name).parent_path();
  for (const auto& [peer, link] : progress.operation.links) {
    const std::string out = comm.members[comm.rank] + "-" + comm.members[peer];
    const std::string in = comm.members[peer] + "-" + comm.members[comm.rank];
    const std::string number = "-" + std::to_string(counts[out]++);
    progress.routes[peer] = {folder / (out + number), folder / (in + number)};
  }
}

/// A message's first line, as the rank that sends `sent` and receives `received` writes it.
std::string heading(const Operation& operation, const std::vector<Span>& sent,
                    const std::vector<Span>& received) {
  std::string line =
      operation.call + " on " + std::filesystem::path(operation.comm->name).filename().string();
  for (const Span& span : sent) line += ", sends " + std::to_string(span.bytes);
  for (const Span& span : received) line += ", receives " + std::to_string(span.bytes);
  return line + "\n";
}

void send_all(const Progress& progress) {
  const Operation& operation = progress.operation;
  for (const auto& [peer, link] : operation.links) {
    std::string bytes;
    for (const auto [data, size] : link.sent) {
      bytes.resize(bytes.size() + size);
      copy_now(bytes.data() + bytes.size() - size, data, size);
    }
    if (operation.prepare) operation.prepare(bytes);
    post(progress.routes.at(peer).out, heading(operation, link.sent, link.received) + bytes);
  }
}

void deliver(const std::string& bytes, const std::vector<Span>& spans) {
  const char* next = bytes.data();
  for (const auto [data, size] : spans) {
    copy_now(data, next, size);
    next += size;
  }
}

void receive_all(const Progress& progress) {
  const Operation& operation = progress.operation;
  std::vector<std::string> parts;
  for (const auto& [peer, link] : operation.links) {
    const std::string& path = progress.routes.at(peer).in;
    const std::string message = read_message(path);
    std::filesystem::remove(path);
    const std::string expected = heading(operation, link.received, link.sent);
    if (!message.starts_with(expected)) {
      fault(("NCCL calls do not match. Rank " + std::to_string(operation.comm->rank) + " has\n" +
             heading(operation, link.sent, link.received) + "where rank " + std::to_string(peer) +
             " has\n" + message.substr(0, message.find('\n') + 1))
                .c_str());
    }
    parts.push_back(message.substr(expected.size()));
    if (!operation.reduce) deliver(parts.back(), link.received);
  }
  const auto own = operation.links.find(operation.comm->rank);
  if (operation.reduce && !own->second.received.empty()) {
    deliver(operation.reduce(parts), own->second.received);
  }
}

bool is_running(const std::string& member) {
  std::ifstream status("/proc/" + member.substr(0, member.find('.')) + "/stat");
  std::string line;
  return std::getline(status, line) && line.at(line.rfind(')') + 2) != 'Z';
}

bool attempt(Progress& progress) {
  Comm& comm = *progress.operation.comm;
  if (comm.aborted) return true;
  if (progress.routes.empty()) number_messages(progress);
  if (!std::exchange(progress.posted, true)) send_all(progress);
  for (const auto& [peer, route] : progress.routes) {
    if (has_arrived(route.in)) continue;
    // As on a card, the call hangs until somebody aborts the communicator.
    if (!is_running(comm.members[peer]) && !has_arrived(route.in)) comm.error = ncclRemoteError;
    return false;
  }
  receive_all(progress);
  progress.routes.clear();  // A graph may run it again.
  progress.posted = false;
  return true;
}

/// Work runs late, but a card would not leave another rank waiting. So a thread runs the
/// operations whose messages have begun to arrive.
void answer_when_asked(const std::shared_ptr<Progress>& progress) {
  static auto& open = *new std::list<std::shared_ptr<Progress>>;
  open.push_back(progress);
  [[maybe_unused]] static const bool started = [] {
    std::thread([] {
      for (;;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        const Entry entry;
        open.remove_if([](const auto& each) {
          const bool asked = std::ranges::any_of(
              each->routes, [](const auto& route) { return has_arrived(route.second.in); });
          return has_run(each->point) || (asked && advance(each->point));
        });
      }
    }).detach();
    return true;
  }();
}

}  // namespace

cudaError_t issue(Operation operation) {
  for (const auto& [peer, link] : operation.links) {
    for (const auto* spans : {&link.sent, &link.received}) {
      for (const auto [data, bytes] : *spans) {
        if (bytes > 0 && owner_of(data) < -1) fault("NCCL was given pageable host memory");
      }
    }
  }
  cudaStream_t stream = operation.stream;
  if (const auto error = resolve(stream)) return error;
  const auto progress = std::make_shared<Progress>(Progress{std::move(operation)});
  Comm& comm = *progress->operation.comm;
  const bool captured = is_capturing(stream);
  if (!captured) number_messages(*progress);
  const auto error = enqueue_attempt(
      stream, Activity::other, [progress] { return attempt(*progress); }, comm.last);
  if (error != cudaSuccess || captured) return error;
  comm.last = progress->point = {stream, stream->newest};
  answer_when_asked(progress);
  return cudaSuccess;
}

}  // namespace emulator::nccl
