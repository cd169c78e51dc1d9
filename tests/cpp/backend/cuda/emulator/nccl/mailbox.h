// Messages between ranks, as files in a folder that they share. Sending never waits.
#pragma once

#include <optional>
#include <string>

namespace emulator::nccl {

/// HALFSTEP_SIMULATOR_FOLDER, or a new one that is removed at exit.
const std::string& own_folder();

/// The file appears whole or not at all.
void post(const std::string& path, const std::string& message);
bool has_arrived(const std::string& path);
std::string read_message(const std::string& path);

}  // namespace emulator::nccl
