find_package(QCustomPlotQt6 REQUIRED)

add_library(espalier_views STATIC)
target_source_directories(espalier_views .)
set_target_properties(espalier_views PROPERTIES AUTOMOC ON AUTOGEN_ORIGIN_DEPENDS OFF)
target_link_libraries(espalier_views PUBLIC espalier_core Qt6::Widgets PRIVATE QCustomPlotQt6::QCustomPlotQt6)
target_precompile_headers(espalier_views PRIVATE <qcustomplot.h> <QtWidgets> ${ESPALIER_COMMON_HEADERS})
