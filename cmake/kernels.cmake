# softleap_cpu: the CPU driver, and the rules compiled once per instruction set. Needs no Python.
set(csrc "${CMAKE_CURRENT_LIST_DIR}/../csrc")

add_library(softleap_options INTERFACE)
target_include_directories(softleap_options INTERFACE "${csrc}")

find_package(xsimd 14 CONFIG QUIET)
if(xsimd_FOUND)
  target_link_libraries(softleap_options INTERFACE xsimd)
else()
  # xsimd is not on the Python package index by itself, but pythran carries its headers.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('pythran').submodule_search_locations[0])"
    OUTPUT_VARIABLE pythran_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  target_include_directories(softleap_options SYSTEM INTERFACE "${pythran_dir}")
endif()

if(NOT MSVC)
  # Only the fma() calls in the source fuse, so a result does not depend on how a loop was unrolled.
  target_compile_options(softleap_options INTERFACE
    -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
endif()
if(SOFTLEAP_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(softleap_options INTERFACE ${sanitize} -O1 -g1
    --param=asan-instrumentation-with-call-threshold=0)  # compiles faster than inline checks
  target_link_options(softleap_options INTERFACE ${sanitize})
endif()

add_library(softleap_cpu STATIC "${csrc}/cpu/dispatch.cpp" "${csrc}/cpu/driver.cpp")
foreach(part blocking bundling costs layer live network plan schedule tile)
  target_sources(softleap_cpu PRIVATE "${csrc}/sparse/${part}.cpp")
endforeach()
target_link_libraries(softleap_cpu PUBLIC softleap_options)

# A second OpenMP runtime in a process can hang or crash it, so threads come from torch's or none.
if(APPLE)
  # No library is linked: the symbols are found at load time, in the libomp that torch has loaded.
  target_compile_options(softleap_cpu PRIVATE "SHELL:-Xpreprocessor -fopenmp")
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT WIN32)
  # libgomp.so.1 is linked by name and never bundled, so the loader takes torch's copy.
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(softleap_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler's OpenMP runtime is not torch's: the kernels will use one thread")
endif()

function(add_isa name arch bits gnu_flags msvc_flags)
  add_library(softleap_${name} OBJECT "${csrc}/cpu/kernels.cpp" "${csrc}/sparse/kernels.cpp")
  target_sources(softleap_${name} PRIVATE "${csrc}/network/passes.cpp")
  target_compile_definitions(softleap_${name} PRIVATE SOFTLEAP_PASSES=${name}_passes)
  target_link_libraries(softleap_${name} PRIVATE softleap_options)
  target_compile_definitions(softleap_${name} PRIVATE
    "SOFTLEAP_ARCH=${arch}" SOFTLEAP_VECTOR_BITS=${bits} SOFTLEAP_KERNELS=${name}_kernels)
  if(MSVC)
    target_compile_options(softleap_${name} PRIVATE ${msvc_flags})
  else()
    target_compile_options(softleap_${name} PRIVATE ${gnu_flags})
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT SOFTLEAP_SANITIZE)
    # Hoists a rule's options out of its loop.
    target_compile_options(softleap_${name} PRIVATE --param=max-unswitch-insns=600)
  endif()
  target_sources(softleap_cpu PRIVATE $<TARGET_OBJECTS:softleap_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_isa(neon xsimd::neon64 128 "" "")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_isa(baseline xsimd::sse2 128 "" "")
  # Every processor with AVX2 and FMA also has F16C.
  add_isa(avx2 "xsimd::fma3<xsimd::avx2>" 256 "-mavx2;-mfma;-mf16c" "/arch:AVX2")
  add_isa(avx512 xsimd::avx512bw 512 "-mavx512f;-mavx512cd;-mavx512dq;-mavx512bw;-mfma" "/arch:AVX512")
else()
  message(FATAL_ERROR "softleap builds for x86-64 and AArch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()
