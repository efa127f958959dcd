# Finds LibTorch's headers and libraries, as the target LibTorch::LibTorch.
#
# It looks where find_package(Torch) would: Torch_DIR, Torch_ROOT and CMAKE_PREFIX_PATH. It does not
# load TorchConfig.cmake, which in a CUDA build demands a CUDA toolkit that the adapters do not need.

find_file(LibTorch_CONFIG TorchConfig.cmake
  HINTS ${Torch_DIR} ${Torch_ROOT} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
  PATH_SUFFIXES share/cmake/Torch Torch)
if(LibTorch_CONFIG)
  get_filename_component(LibTorch_PREFIX "${LibTorch_CONFIG}/../../../.." ABSOLUTE)
  find_path(LibTorch_INCLUDE_DIR ATen/ATen.h HINTS ${LibTorch_PREFIX}/include NO_DEFAULT_PATH)
  foreach(library torch torch_cpu c10)
    find_library(LibTorch_${library} ${library} HINTS ${LibTorch_PREFIX}/lib NO_DEFAULT_PATH)
  endforeach()
  # Wheels before 2.7 use libstdc++'s old ABI, which all code that links them must share.
  file(STRINGS ${LibTorch_CONFIG} LibTorch_OLD_ABI REGEX "-D_GLIBCXX_USE_CXX11_ABI=0")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_torch LibTorch_torch_cpu LibTorch_c10 LibTorch_INCLUDE_DIR)

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED)
  target_include_directories(LibTorch::LibTorch INTERFACE
    ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
  # libtorch.so has no symbol that we call, but loading it registers the accelerators.
  target_link_libraries(LibTorch::LibTorch INTERFACE
    -Wl,--push-state,--no-as-needed ${LibTorch_torch} -Wl,--pop-state
    ${LibTorch_torch_cpu} ${LibTorch_c10})
endif()
