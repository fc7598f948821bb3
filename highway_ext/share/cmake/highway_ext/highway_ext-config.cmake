# Defines highway_ext::highway_ext: the library, its headers, and the libtorch that it was built for.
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

function(_highway_ext_add_target package torch)
  set(libraries)
  foreach(name torch torch_cpu torch_cuda c10 c10_cuda)
    if(EXISTS "${torch}/lib/lib${name}.so")
      list(APPEND libraries "${torch}/lib/lib${name}.so")
    endif()
  endforeach()
  set(library "${package}/lib/libhighway_ext.so")
  # A linker drops a library that is there only for its static registrations. torch comes first, so
  # that the CUDA and OpenMP libraries that get loaded are the ones that it ships with.
  list(JOIN libraries "\" \"" quoted)
  set(kept "SHELL:-Wl,--push-state,--no-as-needed \"${quoted}\" \"${library}\" -Wl,--pop-state")

  file(READ "${torch}/share/cmake/Torch/TorchConfig.cmake" config)
  set(standard 20)  # Recent releases need it, and no longer set this property.
  if(config MATCHES "CXX_STANDARD ([0-9]+)")
    set(standard ${CMAKE_MATCH_1})
  endif()

  add_library(highway_ext::highway_ext SHARED IMPORTED)
  set_target_properties(highway_ext::highway_ext PROPERTIES
    IMPORTED_LOCATION "${library}"
    INTERFACE_INCLUDE_DIRECTORIES
      "${package}/include;${torch}/include;${torch}/include/torch/csrc/api/include"
    INTERFACE_COMPILE_FEATURES cxx_std_${standard}
    INTERFACE_LINK_LIBRARIES "${libraries}"
    INTERFACE_LINK_OPTIONS "${kept}")
endfunction()

function(_highway_ext_import package)
  file(READ "${package}/_built.json" record)
  string(JSON wanted GET "${record}" torch)
  string(JSON architectures LENGTH "${record}" architectures)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+\\.[0-9]+" wanted_release "${wanted}")

  set(torch "")
  _highway_ext_find_torch("${package}" "${record}" torch)
  if(NOT torch)
    set(problem "no torch was found")
  else()
    _highway_ext_torch_version("${torch}" found)
    if(NOT found STREQUAL wanted AND NOT found STREQUAL wanted_release)
      set(problem "the torch in ${torch} is ${found}")
    elseif(architectures AND NOT EXISTS "${torch}/lib/libtorch_cuda.so")
      set(problem "the torch in ${torch} has no CUDA support")
    else()
      _highway_ext_add_target("${package}" "${torch}")
      # A later find_package(Torch) must find the same one.
      set(Torch_DIR "${torch}/share/cmake/Torch" PARENT_SCOPE)
      return()
    endif()
  endif()
  set(${CMAKE_FIND_PACKAGE_NAME}_FOUND FALSE PARENT_SCOPE)
  set(${CMAKE_FIND_PACKAGE_NAME}_NOT_FOUND_MESSAGE
    "highway_ext was built for torch ${wanted}, but ${problem}. Put the right torch's \
torch.utils.cmake_prefix_path first in CMAKE_PREFIX_PATH, or reinstall highway_ext with \
--no-build-isolation beside the torch that you want." PARENT_SCOPE)
endfunction()

if(NOT TARGET highway_ext::highway_ext)
  get_filename_component(_highway_ext_package "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  _highway_ext_import("${_highway_ext_package}")
  unset(_highway_ext_package)
endif()
