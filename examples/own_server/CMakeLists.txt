# cmake -S . -B build -Dstepwire_DIR="$(stepwire config --cmakedir)" && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(own_server LANGUAGES CXX)

find_package(stepwire 0.1 REQUIRED)
add_executable(server server.cpp)
target_compile_features(server PRIVATE cxx_std_17)
target_link_libraries(server PRIVATE stepwire::stepwire)
