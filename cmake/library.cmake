# libstepwire: all the C++, and the codec. It has no Python in it.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp coordinator/*.cpp transports/*.cpp)

# rdma:// needs the headers of libibverbs 32 or later. The library itself is loaded on first use.
find_path(IBVERBS_INCLUDE_DIR infiniband/verbs.h)
if(IBVERBS_INCLUDE_DIR)
  file(STRINGS "${IBVERBS_INCLUDE_DIR}/infiniband/verbs.h" has_ibverbs REGEX ibv_query_gid_table)
endif()
if(has_ibverbs)
  set(verbs_headers "${IBVERBS_INCLUDE_DIR}")
  list(FILTER sources EXCLUDE REGEX "/transports/rdma/no_verbs.cpp$")
else()
  message(STATUS "Building without rdma://, which needs libibverbs-dev 32 or later")
  list(FILTER sources EXCLUDE REGEX "/transports/rdma/verbs/")
endif()

translate_cython(codec stepwire.wire._core)
set(codec "${generated}/stepwire/wire/_core.cpp")
add_library(stepwire SHARED ${sources} "${codec}")
target_include_directories(stepwire
  PRIVATE . csrc
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>)
target_include_directories(stepwire SYSTEM PRIVATE ${verbs_headers})
# A fused multiply-add rounds once instead of twice, so results would depend on the CPU.
set(exact_floats -ffp-contract=off -fno-fast-math)
target_compile_options(stepwire PRIVATE ${exact_floats} -fno-math-errno -fno-trapping-math
  -fno-semantic-interposition -fno-plt -Wall -Wextra
  # GCC would turn the loop that copies a short row back into a call to memmove.
  $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
target_compile_definitions(stepwire PRIVATE STEPWIRE_RELEASE="${PROJECT_VERSION}")
find_package(Threads REQUIRED)
target_link_libraries(stepwire PRIVATE Threads::Threads ${CMAKE_DL_LIBS} rt)

# The codec is a Cython module whose set-up is never run. With each function in a section of its own,
# the linker drops that set-up, and `-z defs` fails the build if any use of Python is left. ASan would keep
# the set-up alive through its list of globals.
set(no_asan_globals "$<IF:$<CXX_COMPILER_ID:Clang>,-mllvm;-asan-globals=0,--param=asan-globals=0>")
set_source_files_properties("${codec}" PROPERTIES INCLUDE_DIRECTORIES "${Python_INCLUDE_DIRS}"
  COMPILE_DEFINITIONS "CYTHON_EXTERN_C=extern \"C\"" SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-ffunction-sections;-fdata-sections;-w;${no_asan_globals}")
string(REPLACE "." "_" private_version "${PROJECT_VERSION}")
configure_file(cmake/libstepwire.map.in libstepwire.map @ONLY)
set_target_properties(stepwire PROPERTIES LINK_DEPENDS "${PROJECT_BINARY_DIR}/libstepwire.map")
target_link_options(stepwire PRIVATE LINKER:--gc-sections LINKER:-Bsymbolic-functions
  "LINKER:--version-script=${PROJECT_BINARY_DIR}/libstepwire.map")
# Under clang, a sanitizer's own symbols come from the program.
if(NOT STEPWIRE_INSTRUMENT AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  target_link_options(stepwire PRIVATE LINKER:-z,defs)
endif()

# Most of a small file's time goes into the standard headers, so files are compiled in groups.
set_target_properties(stepwire PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source ${sources})
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE path)
  string(REGEX MATCH "^(csrc/kernels|csrc/table|transports/rdma|[a-z]+)" group "${path}")
  string(MAKE_C_IDENTIFIER "${group}" group)
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
endforeach()
