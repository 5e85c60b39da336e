cmake_minimum_required(VERSION 3.24)
project(fastot LANGUAGES CXX)

option(FASTOT_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(fastot_options INTERFACE)
target_include_directories(fastot_options INTERFACE cpp)
target_compile_options(fastot_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-ffp-contract=fast>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${FASTOT_WERROR}>>:-Werror>")

pybind11_add_module(_cpu NO_EXTRAS cpp/bindings/cpu_module.cpp
  cpp/runtime/memory.cpp cpp/runtime/monitor.cpp cpp/runtime/parallel.cpp cpp/runtime/sort.cpp)
target_link_libraries(_cpu PRIVATE fastot_options OpenMP::OpenMP_CXX)
install(TARGETS _cpu DESTINATION fastot)

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT cpp/kernels/transport.cpp cpp/kernels/mixture.cpp)
  target_compile_definitions(kernels_${name} PRIVATE FASTOT_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(kernels_${name} PRIVATE fastot_options)
  target_link_libraries(_cpu PRIVATE kernels_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(baseline)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
else()
  message(FATAL_ERROR "fastot runs on x86-64 and 64-bit Arm, not on ${CMAKE_SYSTEM_PROCESSOR}")
endif()
