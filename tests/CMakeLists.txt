find_package(GTest REQUIRED)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(Qt6 REQUIRED COMPONENTS Test)
find_package(ZLIB REQUIRED)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET libzip)

add_library(espalier_test_support INTERFACE)
target_link_libraries(espalier_test_support INTERFACE espalier_core GTest::gtest GTest::gmock)

# -O1 compiles faster. The engine's precompiled header is valid only with these two flags, which its -O2 implies.
set(test_optimization "$<$<CONFIG:Release>:-O1;-munroll-only-small-loops;-mvzeroupper>")

add_library(espalier_tiny_models STATIC)
target_unity_sources(espalier_tiny_models support/tiny_model.cpp support/tiny_sam.cpp)
target_link_libraries(espalier_tiny_models PRIVATE espalier_engine LibTorch)
target_reuse_precompiled_header(espalier_tiny_models espalier_engine)
target_compile_options(espalier_tiny_models PRIVATE ${test_optimization})

# An executable that uses the engine's internal headers.
function(add_engine_executable name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE espalier_engine espalier_test_support espalier_tiny_models LibTorch)
  target_reuse_precompiled_header(${name} espalier_engine)
  target_compile_options(${name} PRIVATE ${test_optimization})
endfunction()

add_engine_executable(engine-tests)
target_source_directories(engine-tests unit/backend unit/export unit/models unit/pipeline unit/solvers)
target_unity_sources(engine-tests
  integration/llm_compression_test.cpp integration/run_analysis_test.cpp integration/sam_compression_test.cpp)
# Their directories have few files each, so all unit tests of the engine share one translation unit.
get_target_property(unit_sources engine-tests SOURCES)
list(FILTER unit_sources INCLUDE REGEX /unit/)
set_source_files_properties(${unit_sources} PROPERTIES UNITY_GROUP unit)
target_link_libraries(engine-tests PRIVATE GTest::gtest_main)
add_test(NAME engine COMMAND engine-tests --gtest_filter=-*/cuda)
add_test(NAME engine-cuda COMMAND engine-tests --gtest_filter=*/cuda)
set_tests_properties(engine-cuda PROPERTIES SKIP_REGULAR_EXPRESSION "this machine has no GPU")
# The kernel tests again, as on a processor with only AVX2, and with only SSE.
add_test(NAME engine-avx2 COMMAND engine-tests --gtest_filter=*Kernel.*-*/cuda)
set_tests_properties(engine-avx2 PROPERTIES ENVIRONMENT "ATEN_CPU_CAPABILITY=avx2;ONEDNN_MAX_CPU_ISA=AVX2")
add_test(NAME engine-baseline COMMAND engine-tests --gtest_filter=*Kernel.*-*/cuda)
set_tests_properties(engine-baseline PROPERTIES ENVIRONMENT "ATEN_CPU_CAPABILITY=default;ONEDNN_MAX_CPU_ISA=SSE41")
add_engine_executable(print-logits reference/print_logits.cpp)

# Built on request: `cmake --build build --target benchmarks`.
add_subdirectory(benchmarks EXCLUDE_FROM_ALL)

# The remaining suites spend their time in the libraries, and compile twice as fast at -O0.
add_compile_options(-O0)

add_library(espalier_test_main OBJECT support/main.cpp)
target_link_libraries(espalier_test_main PUBLIC espalier_test_support)
target_precompile_headers(espalier_test_main PRIVATE <gmock/gmock.h> ${ESPALIER_COMMON_HEADERS})

# Usage: add_test_suite(NAME DIRECTORIES directory... LIBRARIES library...)
function(add_test_suite name)
  cmake_parse_arguments(PARSE_ARGV 1 suite "" "" "DIRECTORIES;LIBRARIES")
  add_executable(${name}-tests)
  if(suite_DIRECTORIES)
    target_source_directories(${name}-tests ${suite_DIRECTORIES})
  endif()
  target_link_libraries(${name}-tests PRIVATE espalier_test_support ${suite_LIBRARIES})
  target_reuse_precompiled_header(${name}-tests espalier_test_main)
  add_test(NAME ${name} COMMAND ${name}-tests)
endfunction()

add_test_suite(core DIRECTORIES unit/config unit/datasets unit/formats unit/heatmap unit/io unit/project unit/tokenizer
  LIBRARIES espalier_test_main HDF5::HDF5 PkgConfig::LIBZIP)
add_test_suite(inputs DIRECTORIES unit/inputs LIBRARIES espalier_inputs Qt6::Gui Qt6::Network PkgConfig::LIBZIP ZLIB::ZLIB)
add_test_suite(tasks LIBRARIES espalier_test_main espalier_tasks espalier_tiny_models)
target_sources(tasks-tests PRIVATE integration/tasks_test.cpp)
add_dependencies(tasks-tests espalier-cli)

add_test_suite(fault-injection DIRECTORIES fault_injection LIBRARIES espalier_test_main espalier_tasks espalier_tiny_models)
# So that HDF5 and the standard library call the executable's replacements of the system calls.
set_target_properties(fault-injection-tests PROPERTIES ENABLE_EXPORTS ON)
# OpenMP's threads do not survive a fork.
set_tests_properties(fault-injection PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

add_executable(gui-tests)
target_source_directories(gui-tests gui)
target_precompile_headers(gui-tests PRIVATE <QtTest> <QtWidgets> <gmock/gmock.h> ${ESPALIER_COMMON_HEADERS})
target_link_libraries(gui-tests PRIVATE espalier_gui espalier_tasks espalier_test_support espalier_tiny_models Qt6::Test)
target_compile_definitions(gui-tests PRIVATE ESPALIER_RELEASED_PROJECTS="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_test(NAME gui COMMAND gui-tests)
# On a busy machine, thread synchronization makes a tiny model many times slower.
set_tests_properties(gui PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

# Comparisons with reference implementations, in Python.
add_executable(print-tokens reference/print_tokens.cpp)
target_link_libraries(print-tokens PRIVATE espalier_core)
add_executable(print-images reference/print_images.cpp)
target_link_libraries(print-images PRIVATE espalier_inputs)
set(ESPALIER_PEER_PYTHON "" CACHE FILEPATH "A Python that has the packages of tests/reference/requirements.txt")
# Most of the time goes to process startup, which uses one core, so two files are tested at once.
add_test(NAME reference
  COMMAND "${ESPALIER_PEER_PYTHON}" -m pytest -q --numprocesses=2 --dist=loadfile ${CMAKE_CURRENT_SOURCE_DIR}/reference)
set_tests_properties(reference PROPERTIES PROCESSORS 2
  ENVIRONMENT "ESPALIER_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY};OMP_NUM_THREADS=1")
if(NOT ESPALIER_PEER_PYTHON)
  set_tests_properties(reference PROPERTIES DISABLED ON)
endif()
