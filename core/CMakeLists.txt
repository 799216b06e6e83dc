find_package(fmt REQUIRED)
find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
find_package(nlohmann_json REQUIRED)
find_package(Protobuf REQUIRED)
find_library(ONNX_PROTO onnx_proto REQUIRED)
pkg_check_modules(CORE_DEPENDENCIES REQUIRED IMPORTED_TARGET libpcre2-8>=10.40 libutf8proc libxxhash libzip)

# The directories that do not use Torch.
add_library(espalier_core STATIC)
target_source_directories(espalier_core common config datasets formats heatmap io project tokenizer)
target_embed_text(espalier_core get_render_chats_script tokenizer/render_chats.py)
target_link_libraries(espalier_core
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE HDF5::HDF5 ${ONNX_PROTO} PkgConfig::CORE_DEPENDENCIES protobuf::libprotobuf)
target_precompile_headers(espalier_core PRIVATE ${ESPALIER_COMMON_HEADERS})
set_source_files_properties(io/onnx_graph.cpp PROPERTIES COMPILE_DEFINITIONS "ONNX_ML;ONNX_NAMESPACE=onnx")

# A virtual environment's interpreter is four levels above its site-packages/torch.
find_program(ESPALIER_PYTHON python3 HINTS ${ESPALIER_TORCH_DIR}/../../../../bin REQUIRED
  DOC "A Python that has the packages of installers/requirements.txt")
set_source_files_properties(common/python_script.cpp
  PROPERTIES COMPILE_DEFINITIONS ESPALIER_DEFAULT_PYTHON="${ESPALIER_PYTHON}")

# These loop over every weight or pixel, and GCC does not vectorize them at -O2.
file(GLOB vectorized_sources CONFIGURE_DEPENDS formats/*.cpp heatmap/*.cpp)
set_source_files_properties(${vectorized_sources} datasets/mask.cpp io/compressed_layer.cpp io/native_layer.cpp
  io/source_quantization.cpp models/fingerprint.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

# Model specifications do not use Torch either. Each file of families/ is registered by its name.
file(GLOB family_sources CONFIGURE_DEPENDS models/llm/families/*.cpp)
foreach(source ${family_sources})
  cmake_path(GET source STEM name)
  string(APPEND family_declarations "std::vector<ModelFamily> list_${name}_families();\n")
  string(APPEND family_calls "  all_families.append_range(families::list_${name}_families());\n")
endforeach()
file(CONFIGURE OUTPUT families.cpp @ONLY CONTENT [[
#include "core/models/llm/model_config.h"
namespace espalier {
namespace families {
@family_declarations@}
std::vector<ModelFamily> list_model_families() {
  std::vector<ModelFamily> all_families;
@family_calls@  return all_families;
}
}
]])
set(spec_sources ${family_sources} models/llm/block_spec.cpp models/llm/family.cpp
  models/llm/model_config.cpp models/llm/rope_config.cpp)
list(TRANSFORM spec_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ REGEX ^models/)
target_unity_sources(espalier_core ${spec_sources})
target_sources(espalier_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/families.cpp)

# tests/fuzz builds without Torch.
if(TARGET LibTorch)
  add_subdirectory(kernels)
  add_library(espalier_engine STATIC)
  target_source_directories(espalier_engine api backend evaluation export models pipeline quantization solvers)
  get_target_property(engine_sources espalier_engine SOURCES)
  list(REMOVE_ITEM engine_sources ${spec_sources})
  set_target_properties(espalier_engine PROPERTIES SOURCES "${engine_sources}")
  target_link_libraries(espalier_engine PUBLIC espalier_core PRIVATE espalier_kernels LibTorch)
  target_precompile_headers(espalier_engine PRIVATE <ATen/ATen.h> <future> ${ESPALIER_COMMON_HEADERS})
endif()
