# The options of `make sanitize` and `make fuzz`. This file is included last, so that its -O1 wins.

get_directory_property(targets BUILDSYSTEM_TARGETS)
foreach(target ${targets})
  get_target_property(type ${target} TYPE)
  set(scope PRIVATE)
  if(type STREQUAL INTERFACE_LIBRARY)
    set(scope INTERFACE)
  elseif(NOT type STREQUAL SHARED_LIBRARY)
    continue()  # The modules take their options from module_settings.
  endif()
  # The runtime is preloaded, and not every one has the C++ part that vptr and function need.
  target_compile_options(${target} ${scope} -O1 -gline-tables-only -fno-omit-frame-pointer
    -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=vptr,function
    -fno-sanitize-recover=all -fno-sanitize-coverage=stack-depth)
  target_compile_definitions(${target} ${scope} _GLIBCXX_ASSERTIONS STEPWIRE_INSTRUMENT)
endforeach()
# A call at every comparison would make the kernels crawl, and they parse nothing.
set_source_files_properties(csrc/kernels/kernels.cpp PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)

# The simulation's greenlets are switched inside these two modules, and ASan cannot follow its guards
# on a stack that is copied away. Their heap is checked as usual.
foreach(target stepwire.client.rpc._driver stepwire.client.sessions._sync)
  target_compile_options(${target} PRIVATE "SHELL:-mllvm -asan-stack=0")
endforeach()
