find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

if(SKBUILD_SABI_VERSION)
  # On the stable ABI. What depends on Python's version comes from the package nanobind-backend.
  nanobind_add_module(_native BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS NOMINSIZE)
else()
  nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE)
  set_target_properties(nanobind-static PROPERTIES
                        UNITY_BUILD ${HALFSTEP_BATCHES} UNITY_BUILD_BATCH_SIZE 0)
endif()
halfstep_batch(_native engine dlpack.cpp engine.cpp engine_api.cpp settings.cpp state_tracker.cpp
               tensor_binder.cpp tensor_memory.cpp)
halfstep_batch(_native rest checkpoint.cpp loss_scale.cpp module.cpp muon.cpp ops.cpp parallel.cpp
               store.cpp torch_communicator.cpp)
halfstep_batch(_native stragglers stragglers.cpp)
halfstep_internal(_native)
target_link_libraries(_native PRIVATE halfstep::halfstep)
# The library's symbols stay inside, clear of any other copy in the process.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi DEPENDS _native
                  PYTHON_PATH $<TARGET_FILE_DIR:_native>)

if(SKBUILD)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION halfstep)
  install(TARGETS _native LIBRARY DESTINATION halfstep)
endif()
