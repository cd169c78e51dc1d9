# One library that takes the place of CUDA's runtime, its driver and NCCL in a PyTorch process.
# scripts/simulate_gpu.sh builds and preloads it.

find_path(HALFSTEP_CUDA_HEADERS driver_types.h HINTS $ENV{CUDACXX}/../../include REQUIRED)
# Apart, since the emulator's headers have the names of the toolkit's.
add_library(halfstep_device_properties OBJECT properties.cpp)
halfstep_internal(halfstep_device_properties)
target_include_directories(halfstep_device_properties SYSTEM PRIVATE ${HALFSTEP_CUDA_HEADERS})

add_library(halfstep_simulator SHARED runtime.cpp host_access.cpp
            $<TARGET_OBJECTS:halfstep_device_properties> $<TARGET_OBJECTS:halfstep_cuda_emulator>
            $<TARGET_OBJECTS:halfstep_nccl_stub>)
halfstep_internal(halfstep_simulator)
set(emulator ${PROJECT_SOURCE_DIR}/tests/cpp/backend/cuda/emulator)
target_include_directories(halfstep_simulator PRIVATE ${emulator} ${emulator}/include)
# Under this name, PyTorch takes it for the driver too.
set_target_properties(halfstep_simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

# The extension finds the emulator here first, and so does not get a copy of its own.
get_target_property(libraries _native LINK_LIBRARIES)
set_target_properties(_native PROPERTIES LINK_LIBRARIES "halfstep_simulator;${libraries}")
target_link_options(_native PRIVATE LINKER:--no-as-needed)
