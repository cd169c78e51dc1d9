find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE)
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
