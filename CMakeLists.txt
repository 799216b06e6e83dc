cmake_minimum_required(VERSION 4.4)
project(Espalier VERSION 0.1.0 LANGUAGES C CXX)

option(ESPALIER_WERROR "Treat compiler warnings as errors" OFF)
option(BUILD_TESTING "Build the tests, and define the benchmark targets" ON)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Toolchain)
include(LibTorch)
include(Sources)

find_package(PkgConfig REQUIRED)
find_package(Qt6 6.4 REQUIRED COMPONENTS Core Gui Network Widgets PrintSupport)

add_subdirectory(core)
add_subdirectory(views)
add_subdirectory(app)
add_subdirectory(installers)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
