add_engine_executable(analysis-bench analysis_bench.cpp)
add_engine_executable(block-bench block_bench.cpp)
add_engine_executable(sam-bench sam_bench.cpp)

add_executable(gui-bench gui_bench.cpp)
target_link_libraries(gui-bench PRIVATE espalier_gui espalier_tasks espalier_tiny_models)

add_executable(layer-bench layer_bench.cpp large_run.cpp)
target_link_libraries(layer-bench PRIVATE espalier_gui espalier_test_support)

add_custom_target(benchmarks DEPENDS analysis-bench block-bench gui-bench layer-bench sam-bench)

# A directory that tests and times the GPU on any host that has a driver and the same PyTorch release.
add_custom_target(gpu-check
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/make_gpu_check.sh ${PROJECT_BINARY_DIR}/gpu-check
    $<TARGET_FILE:engine-tests> $<TARGET_FILE:block-bench> $<TARGET_FILE:sam-bench> $<TARGET_FILE:espalier-cli>
  DEPENDS engine-tests block-bench sam-bench espalier-cli)
