# The extension modules: one for each .pyx, all linked against libstepwire.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)

add_library(module_settings INTERFACE)
target_link_libraries(module_settings INTERFACE stepwire Python::NumPy)
target_include_directories(module_settings INTERFACE . csrc)
target_compile_definitions(module_settings INTERFACE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION
  NPY_TARGET_VERSION=NPY_1_25_API_VERSION)
target_compile_options(module_settings INTERFACE ${exact_floats} -O2 -fno-plt -fvisibility=hidden -Wno-invalid-offsetof)
# An RPATH comes before LD_LIBRARY_PATH, where there may be another release of the library.
target_link_options(module_settings INTERFACE LINKER:--disable-new-dtags)

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
  wire/*.pyx coordinator/*.pyx transports/*.pyx src/*.pyx)
list(REMOVE_ITEM modules wire/_core.pyx)
list(TRANSFORM modules REPLACE "^(src/stepwire/)?(.+)\\.pyx$" "stepwire/\\2")
list(TRANSFORM modules REPLACE "/" ".")
translate_cython(modules ${modules})

# Cython's own support code, such as memoryviews, is compiled once into a module of its own.
set(shared stepwire._cython_shared)
file(MAKE_DIRECTORY "${generated}/stepwire")
add_custom_command(OUTPUT "${generated}/stepwire/_cython_shared.cpp"
  COMMAND "${Python_EXECUTABLE}" -m cython -3 --cplus --generate-shared "${generated}/stepwire/_cython_shared.cpp"
  DEPENDS "${cython_file}" VERBATIM)

# An empty library holds the precompiled header, which needs the very flags of the modules.
file(CONFIGURE OUTPUT "${generated}/empty.cpp" CONTENT "")
add_library(module_header OBJECT "${generated}/empty.cpp")
target_link_libraries(module_header PRIVATE module_settings Python::Module)
target_precompile_headers(module_header PRIVATE cmake/modules.hpp)

foreach(module ${shared} ${modules})
  string(REPLACE "." "/" stem "${module}")
  python_add_library(${module} MODULE WITH_SOABI "${generated}/${stem}.cpp")
  target_link_libraries(${module} PRIVATE module_settings)
  target_precompile_headers(${module} REUSE_FROM module_header)
  cmake_path(GET stem FILENAME name)
  cmake_path(GET stem PARENT_PATH folder)
  cmake_path(RELATIVE_PATH lib BASE_DIRECTORY ${folder} OUTPUT_VARIABLE to_lib)
  set_target_properties(${module} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder}
    INSTALL_RPATH "$ORIGIN/${to_lib}" DEFINE_SYMBOL "")
  install(TARGETS ${module} DESTINATION ${folder})
endforeach()
