// The readers and what they need, as one file, which compiles in half the time.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "checkpoint/elements.cpp"
#include "checkpoint/files.cpp"
#include "checkpoint/manifest.cpp"
#include "checkpoint/pieces.cpp"
#include "checkpoint/safetensors.cpp"
#include "checkpoint/settings.cpp"
#include "checkpoint/version_1.cpp"
#include "checkpoint/volume.cpp"
#include "core/paths.cpp"
#include "core/tensor.cpp"
#include "core/text.cpp"
#include "layout/part.cpp"
#include "math/loss_scale.cpp"
#include "math/rule_table.cpp"
#include "step/options.cpp"
// NOLINTEND(bugprone-suspicious-include)

// No reader touches an element.
int halfstep::cpu::step_threads(int /*pool*/) { std::abort(); }
const halfstep::cpu::Kernels& halfstep::cpu::chosen_kernels() { std::abort(); }
