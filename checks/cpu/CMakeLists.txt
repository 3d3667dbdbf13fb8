find_package(Threads REQUIRED)
add_executable(ragged ragged.cc)
target_link_libraries(ragged PRIVATE kernels Threads::Threads)

if(BNNJAX_EMULATE_AVX512)
  set_target_properties(avx512 PROPERTIES COMPILE_OPTIONS "-w;-Wno-psabi" INCLUDE_DIRECTORIES
                                          ${CMAKE_CURRENT_SOURCE_DIR}/emulated)
  target_compile_definitions(ragged PRIVATE BNNJAX_EMULATE_AVX512)
endif()
