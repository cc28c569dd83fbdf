cmake_minimum_required(VERSION 3.26)
project(stepwire LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
include(UseCython)

file(GLOB_RECURSE native_sources CONFIGURE_DEPENDS csrc/*.cpp)
add_library(native STATIC ${native_sources})
target_include_directories(native PUBLIC csrc csrc/include)
# A fused multiply-add rounds once instead of twice, so results would depend on the CPU.
target_compile_options(native PUBLIC -ffp-contract=off -fno-fast-math
                              PRIVATE -O3 -fno-math-errno -fno-trapping-math -Wall -Wextra)
# GCC would turn the loop that copies a short row back into a call to memmove.
target_compile_options(native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
install(DIRECTORY csrc/include/ DESTINATION stepwire/include)

# Cython finds a .pxd by its package path, so it works in a tree of links shaped like the package.
set(mirror "${CMAKE_CURRENT_BINARY_DIR}/mirror")
file(MAKE_DIRECTORY "${mirror}/stepwire")
file(CONFIGURE OUTPUT "${mirror}/stepwire/__init__.py" CONTENT "")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/csrc" "${mirror}/csrc" SYMBOLIC)
set(CYTHON_EXECUTABLE "${Python_EXECUTABLE};${PROJECT_SOURCE_DIR}/ci/strict_cython.py")

# Further arguments are libraries to link.
function(add_cython_module path)
  string(REGEX REPLACE "\\.pyx$" "" stem "${path}")
  string(REPLACE "/" "." module "${stem}")
  cython_transpile("${mirror}/${path}" LANGUAGE CXX MODULE_NAME ${module}
    INCLUDE_DIRECTORIES "${mirror}" OUTPUT "generated/${stem}.cpp" OUTPUT_VARIABLE generated
    CYTHON_ARGS -3 -X boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False)
  python_add_library(${module} MODULE WITH_SOABI "${generated}")
  target_link_libraries(${module} PRIVATE native Python::NumPy ${ARGN})
  target_compile_definitions(${module} PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
  target_compile_options(${module} PRIVATE -O2 -Wno-invalid-offsetof)
  cmake_path(GET stem FILENAME name)
  cmake_path(GET stem PARENT_PATH folder)
  set_target_properties(${module} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  install(TARGETS ${module} DESTINATION ${folder})
endfunction()

# rdma:// is built where libibverbs 32 or later is found. Nothing else links it.
find_path(IBVERBS_INCLUDE_DIR infiniband/verbs.h)
find_library(IBVERBS_LIBRARY ibverbs)
if(IBVERBS_INCLUDE_DIR AND IBVERBS_LIBRARY)
  file(STRINGS "${IBVERBS_INCLUDE_DIR}/infiniband/verbs.h" has_ibverbs REGEX ibv_query_gid_table)
endif()
if(has_ibverbs)
  file(GLOB rdma_sources CONFIGURE_DEPENDS transports/rdma/*.cpp)
  add_library(rdma STATIC ${rdma_sources})
  target_include_directories(rdma PUBLIC transports/rdma "${IBVERBS_INCLUDE_DIR}")
  target_link_libraries(rdma PUBLIC native "${IBVERBS_LIBRARY}")
  target_compile_options(rdma PRIVATE -O2 -Wall -Wextra)
else()
  message(STATUS "Building without rdma://, which needs libibverbs-dev 32 or later")
endif()

foreach(folder wire coordinator transports
               src/stepwire/store src/stepwire/server src/stepwire/client)
  set(source "${PROJECT_SOURCE_DIR}/${folder}")
  cmake_path(GET folder FILENAME package)
  file(CREATE_LINK "${source}" "${mirror}/stepwire/${package}" SYMBOLIC)
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${source}" "${source}/*.pyx")
  foreach(module ${modules})
    if(NOT module MATCHES "^rdma/")
      add_cython_module("stepwire/${package}/${module}")
    elseif(has_ibverbs)
      add_cython_module("stepwire/${package}/${module}" rdma)
    endif()
  endforeach()
endforeach()

# For `make sanitize` and `make fuzz`. It comes last, so that its -O1 wins.
option(STEPWIRE_INSTRUMENT "Build with clang's ASan, UBSan and coverage for libFuzzer" OFF)
if(STEPWIRE_INSTRUMENT)
  get_directory_property(targets BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    # The runtime is preloaded, and not every one has the C++ part that vptr and function need.
    target_compile_options(${target} PRIVATE -O1 -gline-tables-only -fno-omit-frame-pointer
      -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr,function
      -fno-sanitize-recover=all -fno-sanitize-coverage=stack-depth)
    target_compile_definitions(${target} PRIVATE _GLIBCXX_ASSERTIONS)
  endforeach()
  set_source_files_properties(csrc/base/buffer_pool.cpp PROPERTIES
    COMPILE_DEFINITIONS STEPWIRE_INSTRUMENT)
  # A call at every comparison would make the kernels crawl, and they parse nothing.
  set_source_files_properties(csrc/kernels/kernels.cpp PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
endif()
