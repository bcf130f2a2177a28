// The cards' properties and contexts. The figures are an A100's, so that torch and Triton choose their usual paths.

#include <cstring>

#include "state.h"

using namespace stand_in;

// The runtime and the driver number these attributes alike, so one table serves both.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return 8;
    case cudaDevAttrMultiProcessorCount:
      return 108;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrMaxRegistersPerBlock:
      return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 166912;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 167936;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
      return 1400000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrMemoryPoolsSupported:
      return 1;
    case cudaDevAttrIntegrated:
      return state().is_integrated;
    default:
      return 0;
  }
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = state().card_count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = current_index;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= state().card_count) {
    last_error = cudaErrorInvalidDevice;
    return last_error;
  }
  std::lock_guard held(state().lock);
  current_index = index;
  use_current_card();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
  *card = {};
  strcpy(card->name, "Stand-in card");
  card->uuid.bytes[15] = index + 1;  // NVML finds the card again by this last digit.
  card->totalGlobalMem = state().card_size;
  card->integrated = attribute(cudaDevAttrIntegrated);
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsDim[0] = card->maxThreadsPerBlock;
  card->maxThreadsDim[1] = card->maxThreadsPerBlock;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = 65535;
  card->maxGridSize[2] = 65535;
  card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = card->regsPerBlock;
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->maxBlocksPerMultiProcessor = 32;
  card->l2CacheSize = MIB;
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* card, int index) {
  *card = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* card) {
  *card = current_index;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  // Any address will do that is not null and differs between cards.
  *context = reinterpret_cast<CUcontext>(&state().cards[current_index]);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* is_active) {
  std::lock_guard held(state().lock);
  *flags = 0;
  *is_active = state().cards[index].has_context;
  return CUDA_SUCCESS;
}

}  // extern "C"
