# Turns Cython into C++. The library needs this too, for its codec, and needs Python only to build.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import Cython; print(Cython.__file__, end='')"
  OUTPUT_VARIABLE cython_file RESULT_VARIABLE no_cython ERROR_QUIET)
if(no_cython)
  message(FATAL_ERROR "stepwire's codec is written in Cython, which ${Python_EXECUTABLE} lacks. Run "
    "`pip install cython`, or name another Python with -DPython_EXECUTABLE=PATH")
endif()

# Cython finds a .pxd by its package path, so it works in a tree of links shaped like the package.
set(mirror "${PROJECT_BINARY_DIR}/mirror")
file(MAKE_DIRECTORY "${mirror}/stepwire")
file(CONFIGURE OUTPUT "${mirror}/stepwire/__init__.py" CONTENT "")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/csrc" "${mirror}/csrc" SYMBOLIC)
file(GLOB packages src/stepwire/*/__init__.py
  wire/__init__.py coordinator/__init__.py transports/__init__.py)
foreach(package ${packages})
  cmake_path(GET package PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  file(CREATE_LINK "${folder}" "${mirror}/stepwire/${name}" SYMBOLIC)
endforeach()

file(GLOB_RECURSE cython_sources CONFIGURE_DEPENDS
  csrc/*.pxd wire/*.p[xy][dx] coordinator/*.p[xy][dx] transports/*.p[xy][dx] src/*.p[xy][dx])
set(generated "${PROJECT_BINARY_DIR}/generated")

# Adds one rule that translates the modules named after `group`, each to ${generated}/its/name.cpp.
# A file that comes out the same keeps its date, and so is not compiled again.
function(translate_cython group)
  list(TRANSFORM ARGN REPLACE "\\." "/" OUTPUT_VARIABLE stems)
  list(TRANSFORM stems REPLACE "(.+)" "${generated}/\\1.cpp" OUTPUT_VARIABLE outputs)
  set(script "${PROJECT_SOURCE_DIR}/cmake/translate.py")
  set(fresh "${PROJECT_BINARY_DIR}/translated/${group}")
  add_custom_command(OUTPUT ${outputs}
    COMMAND "${Python_EXECUTABLE}" "${script}" "${mirror}" "${fresh}" ${ARGN}
    COMMAND "${CMAKE_COMMAND}" -E copy_directory_if_different "${fresh}" "${generated}"
    DEPENDS "${script}" "${cython_file}" ${cython_sources}
    COMMENT "Translating the ${group} from Cython" VERBATIM)
endfunction()
