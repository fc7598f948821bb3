# Defines highway_ext::highway_ext: the library, its headers, and libtorch. If that is not the one
# that the package was built for, the library is one that is rebuilt for it.
#
# This finds torch's folder, but does not run find_package(Torch). With a CUDA torch that demands a
# CUDA toolkit, which a program that only calls these libraries has no use for.
cmake_policy(VERSION 3.19...3.31)

function(_highway_ext_find_torch package record result)
  if(TORCH_INSTALL_PREFIX)  # Set by an earlier find_package(Torch).
    set(${result} "${TORCH_INSTALL_PREFIX}" PARENT_SCOPE)
    return()
  endif()
  string(JSON built_beside ERROR_VARIABLE absent GET "${record}" torch_folder)
  find_path(_highway_ext_torch_dir TorchConfig.cmake
    HINTS ${Torch_DIR} ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ENV Torch_ROOT ENV CMAKE_PREFIX_PATH
    PATHS "${package}/../torch" "${built_beside}"
    PATH_SUFFIXES Torch share/cmake/Torch
    NO_DEFAULT_PATH)
  if(_highway_ext_torch_dir)
    get_filename_component(torch "${_highway_ext_torch_dir}/../../.." ABSOLUTE)
    set(${result} "${torch}" PARENT_SCOPE)
  endif()
  unset(_highway_ext_torch_dir CACHE)  # So that a wrong torch is not found for ever.
endfunction()

# Such as 2.11.0+cu130. A torch that came from neither pip nor a libtorch archive has only 2.11.0.
function(_highway_ext_torch_version torch result)
  if(EXISTS "${torch}/version.py")
    file(STRINGS "${torch}/version.py" line REGEX "^__version__")
  elseif(EXISTS "${torch}/build-version")
    file(STRINGS "${torch}/build-version" line)
  else()
    file(STRINGS "${torch}/share/cmake/Torch/TorchConfigVersion.cmake" line
      REGEX "set\\(PACKAGE_VERSION " LIMIT_COUNT 1)
  endif()
  string(REGEX MATCH "[0-9][0-9A-Za-z.+]*" version "${line}")
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

# Sets `library`, or else `problem`. The script needs any Python that is new enough, and no torch.
function(_highway_ext_rebuild package torch)
  find_program(HIGHWAY_EXT_PYTHON NAMES python3 python HINTS "${package}/../../../../bin"
    DOC "Runs the rebuild of highway_ext's bindings")
  if(NOT HIGHWAY_EXT_PYTHON)
    set(problem "no Python was found. Name one in HIGHWAY_EXT_PYTHON" PARENT_SCOPE)
    return()
  endif()
  set(environment "PYTHONPATH=${package}")
  if(CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
    list(APPEND environment "CXX=\"${CMAKE_CXX_COMPILER}\"")
  endif()
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -E env ${environment} "${HIGHWAY_EXT_PYTHON}" -m _build "${torch}"
    WORKING_DIRECTORY "${package}"
    RESULT_VARIABLE failure OUTPUT_VARIABLE printed OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT failure)
    set(library "${printed}" PARENT_SCOPE)
  elseif(printed)
    set(problem "${printed}" PARENT_SCOPE)
  else()
    set(problem "${HIGHWAY_EXT_PYTHON} failed. Name Python 3.10 or later in HIGHWAY_EXT_PYTHON"
      PARENT_SCOPE)
  endif()
endfunction()

function(_highway_ext_add_target package library torch version)
  # conda keeps the headers and the libraries in its own prefix, and only links to the libraries
  # here. Through those links, a linker would not find what the libraries need in turn.
  set(home "${torch}")
  if(NOT EXISTS "${torch}/include/ATen")
    get_filename_component(real "${torch}/lib/libc10.so" REALPATH)
    get_filename_component(home "${real}/../.." ABSOLUTE)
  endif()

  set(libraries)
  foreach(name torch torch_cpu torch_cuda c10 c10_cuda)
    if(EXISTS "${home}/lib/lib${name}.so")
      list(APPEND libraries "${home}/lib/lib${name}.so")
    endif()
  endforeach()
  # conda's torch needs conda's C++ library, which can be newer than the compiler's own.
  if(NOT home STREQUAL torch AND EXISTS "${home}/lib/libstdc++.so.6")
    list(APPEND libraries "${home}/lib/libstdc++.so.6")
  endif()
  # A linker drops a library that is there only for its static registrations. torch comes first, so
  # that the CUDA and OpenMP libraries that get loaded are the ones that it ships with.
  list(JOIN libraries "\" \"" quoted)
  set(kept "SHELL:-Wl,--push-state,--no-as-needed \"${quoted}\" \"${library}\" -Wl,--pop-state")

  file(READ "${torch}/share/cmake/Torch/TorchConfig.cmake" config)
  set(standard 20)  # Recent releases need it, and no longer set this property.
  if(config MATCHES "CXX_STANDARD ([0-9]+)")
    set(standard ${CMAKE_MATCH_1})
  endif()

  # A change of torch must configure again and recompile, whatever dates its files are given.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
    "${torch}/lib" "${package}/_built.json" "${library}")
  string(MAKE_C_IDENTIFIER "v${version}" stamp)

  add_library(highway_ext::highway_ext SHARED IMPORTED)
  set_target_properties(highway_ext::highway_ext PROPERTIES
    IMPORTED_LOCATION "${library}"
    INTERFACE_INCLUDE_DIRECTORIES
      "${package}/include;${home}/include;${home}/include/torch/csrc/api/include"
    INTERFACE_COMPILE_DEFINITIONS "HIGHWAY_EXT_TORCH=${stamp}"
    INTERFACE_COMPILE_FEATURES cxx_std_${standard}
    INTERFACE_LINK_LIBRARIES "${libraries}"
    INTERFACE_LINK_OPTIONS "${kept}")
endfunction()

function(_highway_ext_import package refusal)
  file(READ "${package}/_built.json" record)
  string(JSON wanted GET "${record}" torch)
  string(JSON architectures LENGTH "${record}" architectures)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+\\.[0-9]+" wanted_release "${wanted}")

  set(torch "")
  _highway_ext_find_torch("${package}" "${record}" torch)
  if(NOT torch)
    set(${refusal} "highway_ext was built for torch ${wanted}, but no torch was found. Add \
torch.utils.cmake_prefix_path to CMAKE_PREFIX_PATH." PARENT_SCOPE)
    return()
  endif()

  _highway_ext_torch_version("${torch}" found)
  set(library "${package}/lib/libhighway_ext.so")
  if((NOT found STREQUAL wanted AND NOT found STREQUAL wanted_release)
     OR (architectures AND NOT EXISTS "${torch}/lib/libtorch_cuda.so"))
    set(problem "")
    _highway_ext_rebuild("${package}" "${torch}")
    if(problem)
      set(${refusal} "highway_ext was built for torch ${wanted}, but the torch in ${torch} is \
${found}, and the bindings could not be rebuilt: ${problem}" PARENT_SCOPE)
      return()
    endif()
  endif()
  _highway_ext_add_target("${package}" "${library}" "${torch}" "${found}")
  # A later find_package(Torch) must find the same one.
  set(Torch_DIR "${torch}/share/cmake/Torch" PARENT_SCOPE)
endfunction()

if(NOT TARGET highway_ext::highway_ext)
  get_filename_component(_highway_ext_package "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  unset(${CMAKE_FIND_PACKAGE_NAME}_NOT_FOUND_MESSAGE)
  _highway_ext_import("${_highway_ext_package}" ${CMAKE_FIND_PACKAGE_NAME}_NOT_FOUND_MESSAGE)
  if(NOT TARGET highway_ext::highway_ext)
    set(${CMAKE_FIND_PACKAGE_NAME}_FOUND FALSE)
  endif()
  unset(_highway_ext_package)
endif()
