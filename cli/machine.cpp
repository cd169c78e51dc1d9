// The info command.
#include <halfstep/backends.h>

#include <fstream>

#include "backend/cpu/threads.h"
#include "commands.h"
#include "core/text.h"
#include "terminal.h"

namespace halfstep::cli {
namespace {

std::string processor() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    const auto colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "unknown";
}

}  // namespace

Result info(const Arguments& /*arguments*/) {
  const Backends found = backends();
  const int threads = cpu::step_threads(0);
  std::string sets;
  for (const std::string& set : found.cpu_available) sets += cat(sets.empty() ? "" : ", ", set);
  const auto built = [](bool is) { return is ? "built" : "not built"; };
  return {{{"version", version()},
           {"processor", processor()},
           {"threads", threads},
           {"cpu", found.cpu},
           {"cpu_available", found.cpu_available},
           {"cuda", found.cuda},
           {"cuda_built", found.cuda_built},
           {"mpi", found.mpi},
           {"nccl", found.nccl}},
          table({{"version", version()},
                 {"processor", processor()},
                 {"threads", cat(threads)},
                 {"cpu", cat(found.cpu, " (available: ", sets, ")")},
                 {"cuda", found.cuda         ? "ready"
                          : found.cuda_built ? "built, but no GPU is visible"
                                             : "not built"},
                 {"mpi", built(found.mpi)},
                 {"nccl", built(found.nccl)}})};
}

}  // namespace halfstep::cli
