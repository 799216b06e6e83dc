# Everything except main(), so that tests can drive the real GUI.
add_library(espalier_gui STATIC)
target_source_directories(espalier_gui .)
set_target_properties(espalier_gui PROPERTIES AUTOMOC ON AUTOGEN_ORIGIN_DEPENDS OFF)
target_link_libraries(espalier_gui PUBLIC espalier_views PRIVATE espalier_tasks)
target_precompile_headers(espalier_gui PRIVATE <QtWidgets> ${ESPALIER_COMMON_HEADERS})

file(GLOB icons CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/resources/icons/*.svg)
qt_add_resources(espalier_gui icons PREFIX / BASE ${PROJECT_SOURCE_DIR}/resources FILES ${icons})
