// No intrinsics: whatever the compiler makes of the vector extensions.
#pragma once

#include "backend/cpu/vector.h"

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Floats> {
  using Type = cpu::VectorLanes<cpu::PortableLanes>;
};

template <>
struct halfstep::math::LanesOf<halfstep::cpu::Words> {
  using Type = cpu::PortableWords;
};
