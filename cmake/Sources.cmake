option(ESPALIER_UNITY_BUILD "Compile the sources of each directory as one translation unit" ON)

# Adds every .cpp file in the given directories and their subdirectories to `target`.
function(target_source_directories target)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  target_unity_sources(${target} ${sources})
endfunction()

# Adds sources to `target`, and compiles those of each directory as one translation unit. A precompiled header does not
# hold the template instantiations of LibTorch's and Qt's inline functions, which cost up to 9 s per translation unit.
function(target_unity_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${ESPALIER_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  foreach(source ${ARGN})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE relative_path)
    cmake_path(GET relative_path PARENT_PATH directory)
    string(MAKE_C_IDENTIFIER "${directory}_" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Reuses the precompiled header of the library `owner`. That is compiled with -fPIC, so executables must be too.
function(target_reuse_precompiled_header target owner)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
  target_precompile_headers(${target} REUSE_FROM ${owner})
endfunction()

# The headers that most translation units include.
set(ESPALIER_COMMON_HEADERS <algorithm> <filesystem> <functional> <map> <optional> <ranges> <set> <span> <stop_token>
  <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)

# Defines `std::string_view espalier::<function>()`, which returns the text of `file`. ccache does not track #embed.
function(target_embed_text target function file)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include <string_view>
namespace espalier {
std::string_view @function@() { return R"embedded(@text@)embedded"; }
}
]])
  target_sources(${target} PRIVATE ${source})
endfunction()
