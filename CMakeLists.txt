cmake_minimum_required(VERSION 3.22)
project(softleap LANGUAGES CXX)

option(SOFTLEAP_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(cmake/kernels.cmake)

pybind11_add_module(_native NO_EXTRAS
  csrc/module.cpp csrc/table/flat.cpp csrc/table/table.cpp csrc/table/tensor.cpp
  csrc/cuda/plan.cpp csrc/sparse/bindings.cpp csrc/network/bindings.cpp)
target_link_libraries(_native PRIVATE softleap_cpu)
install(TARGETS _native LIBRARY DESTINATION softleap)
# NVRTC compiles the GPU kernels from these, on the user's machine.
install(DIRECTORY csrc/rules csrc/cuda DESTINATION softleap/include PATTERN "plan.*" EXCLUDE)
