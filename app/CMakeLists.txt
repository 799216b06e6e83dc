find_package(CLI11 REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET libzip)

qt_add_resources(sample_text_source inputs/sample_text.qrc)
add_library(espalier_inputs STATIC ${sample_text_source})
target_source_directories(espalier_inputs hub inputs)
target_embed_text(espalier_inputs get_read_table_script inputs/read_table.py)
target_link_libraries(espalier_inputs PUBLIC espalier_core Qt6::Core PRIVATE Qt6::Gui Qt6::Network PkgConfig::LIBZIP ZLIB::ZLIB)

# The remaining code only dispatches to the engine and Qt, and compiles faster at -O1.
add_compile_options($<$<CONFIG:Release>:-O1>)

add_library(espalier_tasks STATIC)
target_source_directories(espalier_tasks slurm tasks)
target_link_libraries(espalier_tasks PUBLIC espalier_engine espalier_inputs)

add_executable(espalier-cli)
target_source_directories(espalier-cli cli)
target_link_libraries(espalier-cli PRIVATE espalier_tasks CLI11::CLI11)

add_subdirectory(gui)
add_executable(espalier espalier_main.cpp)
target_link_libraries(espalier PRIVATE espalier_gui)
