// The driver's memory calls, which other libraries and torch's expandable segments use.

#include <sys/mman.h>

#include "blocks.h"

using namespace stand_in;

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const cudaError_t result = allocate(reinterpret_cast<void**>(address), size, Source::card);
  return result == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  release(reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  // Kernel launchers are the only callers, and they ask only for the address on the card.
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *size = 2 * MIB;
  return CUDA_SUCCESS;
}

// A segment's whole range can be used at once, so that cuMemMap has nothing left to do.
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *address = reinterpret_cast<CUdeviceptr>(map_card_memory(size));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  const int result = munmap(reinterpret_cast<void*>(address), size);
  return result == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// A handle is a block that is never written. It is there to take its size from the card.
CUresult cuMemCreate(
    CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*, unsigned long long) {
  return cuMemAlloc(handle, size);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return cuMemFree(handle);
}

}  // extern "C"
