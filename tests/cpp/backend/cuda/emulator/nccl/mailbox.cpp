#include "mailbox.h"

#include <cuda_runtime.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace emulator::nccl {

const std::string& own_folder() {
  static const std::string& folder = *new std::string([] {
    if (const char* given = std::getenv("HALFSTEP_SIMULATOR_FOLDER")) return std::string(given);
    std::string made = std::filesystem::temp_directory_path() / "halfstep-nccl-XXXXXX";
    if (mkdtemp(made.data()) == nullptr) fault("NCCL's stub cannot make its folder");
    std::atexit([] { std::filesystem::remove_all(own_folder()); });
    return made;
  }());
  return folder;
}

void post(const std::string& path, const std::string& message) {
  std::ofstream file(path + ".part", std::ios::binary);
  file << message;
  file.close();
  if (!file) fault("NCCL's stub cannot write a message");
  std::filesystem::rename(path + ".part", path);
}

bool has_arrived(const std::string& path) { return std::filesystem::exists(path); }

std::string read_message(const std::string& path) {
  std::string message(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(message.data(), std::ssize(message));
  return message;
}

}  // namespace emulator::nccl
