// The statistics and the trimming of each card's default pool, from which cudaMallocAsync takes its blocks.
// A pool keeps what it has reserved until it is trimmed, because torch sets a real one to do the same.

#include "blocks.h"

using namespace stand_in;

static Pool& pool_behind(cudaMemPool_t handle) {
  return *reinterpret_cast<Pool*>(handle);
}

static uint64_t statistic(const Pool& pool, cudaMemPoolAttr which) {
  switch (which) {
    case cudaMemPoolAttrReservedMemCurrent:
      return pool.reserved.now;
    case cudaMemPoolAttrReservedMemHigh:
      return pool.reserved.peak;
    case cudaMemPoolAttrUsedMemCurrent:
      return pool.used.now;
    case cudaMemPoolAttrUsedMemHigh:
      return pool.used.peak;
    default:
      return 0;
  }
}

extern "C" {

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* handle, int index) {
  *handle = reinterpret_cast<cudaMemPool_t>(&state().cards[index].pool);
  return cudaSuccess;
}

// torch reads only the statistics, which all have 64 bits.
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t handle, cudaMemPoolAttr which, void* value) {
  std::lock_guard held(state().lock);
  *static_cast<uint64_t*>(value) = statistic(pool_behind(handle), which);
  return cudaSuccess;
}

// Setting a peak resets it, and it starts again from the present amount.
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t handle, cudaMemPoolAttr which, void*) {
  std::lock_guard held(state().lock);
  Pool& pool = pool_behind(handle);
  if (which == cudaMemPoolAttrReservedMemHigh) {
    pool.reserved.peak = pool.reserved.now;
  } else if (which == cudaMemPoolAttrUsedMemHigh) {
    pool.used.peak = pool.used.now;
  }
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t handle, size_t bytes_to_keep) {
  trim(pool_behind(handle), bytes_to_keep);
  return cudaSuccess;
}

// What a graph allocates while it is captured comes from the default pool too, so graphs have nothing of their own.
cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}

}  // extern "C"
