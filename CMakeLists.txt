# The source build: stacks the series on a PyTorch checkout, builds it in place, and
# registers the series' tests with CTest. See docs/upstream.md.
cmake_minimum_required(VERSION 3.20)
project(torch_patches LANGUAGES NONE)

set(PYTORCH "" CACHE PATH "A git checkout of PyTorch")
if(NOT EXISTS "${PYTORCH}/torch/_dynamo")
  message(FATAL_ERROR "Name a git checkout of PyTorch with -DPYTORCH=path")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

add_custom_target(stack
  COMMAND "${Python_EXECUTABLE}" -m torch_patches stack "${PYTORCH}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/tools"
  USES_TERMINAL VERBATIM)

# PyTorch lost its setup.py when it moved to scikit-build-core.
if(EXISTS "${PYTORCH}/setup.py")
  set(develop setup.py develop)
else()
  set(develop -m pip install --verbose --no-build-isolation --editable .)
endif()
add_custom_target(develop ALL
  COMMAND "${Python_EXECUTABLE}" ${develop}
  WORKING_DIRECTORY "${PYTORCH}"
  USES_TERMINAL VERBATIM)
add_dependencies(develop stack)

enable_testing()
file(GLOB tests CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
  test/dynamo/test_*.py test/inductor/test_*.py)
foreach(test IN LISTS tests)
  add_test(NAME "${test}" COMMAND "${Python_EXECUTABLE}" "${test}"
    WORKING_DIRECTORY "${PYTORCH}")
  # An overlay in this environment must not stand in for the build.
  set_tests_properties("${test}" PROPERTIES ENVIRONMENT TORCH_PATCHES=off)
endforeach()
