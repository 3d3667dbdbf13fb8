cmake_minimum_required(VERSION 3.18)
project(bnnjax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi -fno-strict-aliasing)

# The driver and the portable kernels are built for the baseline. Each other instruction set is one
# file with its own flags, chosen at run time.
set(cpu ${CMAKE_CURRENT_SOURCE_DIR}/bnnjax/cpu)
file(GLOB driver ${cpu}/driver/*.cc)
add_library(kernels STATIC ${driver} ${cpu}/isa/portable.cc)
target_include_directories(kernels PUBLIC ${cpu})

function(add_isa name source)
  add_library(${name} OBJECT ${cpu}/isa/${source})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(kernels PUBLIC BNNJAX_X86)
  set(haswell -mavx2 -mfma -mf16c -mbmi2)
  set(skylake ${haswell} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 avx2.cc ${haswell})
  add_isa(avx512bw avx512.cc ${skylake})
  add_isa(avx512_vnni avx512.cc ${skylake} -mavx512vnni -DBNNJAX_VNNI)
  add_isa(avx512 avx512.cc ${skylake} -mavx512vnni -mavx512vpopcntdq -DBNNJAX_VNNI -DBNNJAX_VPOPCNTDQ)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni has_avx2_vnni)  # from GCC 11 and Clang 12 on
  if(has_avx2_vnni)
    target_compile_definitions(kernels PUBLIC BNNJAX_HAS_AVX2_VNNI)
    add_isa(avx2_vnni avx2.cc ${haswell} -mavxvnni -DBNNJAX_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(kernels PUBLIC BNNJAX_ARM)
  add_isa(neon neon.cc)
  add_isa(neon_dot neon.cc -march=armv8.2-a+dotprod -DBNNJAX_NEON_DOT)
endif()

if(BNNJAX_CHECKS)
  add_subdirectory(checks/cpu)
  return()
endif()

# Found without importing jaxlib, whose headers are all that the build needs.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)

add_library(_kernels MODULE ${cpu}/ffi/entries.cc)
set_target_properties(_kernels PROPERTIES PREFIX "" SUFFIX ".so")
target_include_directories(_kernels SYSTEM PRIVATE ${jaxlib}/include)
target_link_libraries(_kernels PRIVATE kernels)
install(TARGETS _kernels LIBRARY DESTINATION bnnjax/cpu)
