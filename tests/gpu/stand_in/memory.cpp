// The runtime's calls that take, free, describe and copy memory.

#include <algorithm>
#include <cstring>
#include <iterator>

#include "blocks.h"

using namespace stand_in;

// Larger fills, and larger copies within the card, are left out as kernels are. They would cost time and disk.
constexpr size_t LARGEST_REAL_FILL = MIB;
// Linux keeps a little memory free, however much its file cache would like to take.
constexpr size_t LEFT_BY_FILE_CACHE = 64 * MIB;

// The runtime remembers a failure for cudaGetLastError, whereas the driver only returns it.
static cudaError_t remembered(cudaError_t result) {
  if (result != cudaSuccess) {
    last_error = result;
  }
  return result;
}

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) {
  return remembered(allocate(address, size, Source::card));
}

cudaError_t cudaMallocAsync(void** address, size_t size, cudaStream_t) {
  return remembered(allocate(address, size, Source::pool));
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return remembered(allocate(address, size, Source::pinned_host));
}

cudaError_t cudaFree(void* address) {
  release(address);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t) {
  return cudaFree(address);
}

cudaError_t cudaFreeHost(void* address) {
  return cudaFree(address);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard held(state().lock);
  const size_t available = use_current_card().free_bytes();
  // On unified memory the file cache looks taken, although it gives way to any allocation.
  const size_t cached = std::min(state().file_cache, remainder(available, LEFT_BY_FILE_CACHE));
  *free = available - cached;
  *total = state().card_size;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  std::lock_guard held(state().lock);
  *found = {};  // This describes ordinary host memory.
  char* const byte = static_cast<char*>(const_cast<void*>(address));
  const auto following = state().blocks.upper_bound(byte);
  if (following == state().blocks.begin()) {
    return cudaSuccess;
  }
  const auto& [start, block] = *std::prev(following);
  if (byte < start + block.size) {
    const bool is_pinned = block.source == Source::pinned_host;
    found->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found->device = is_pinned ? 0 : block.card;
    found->devicePointer = byte;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  if (kind != cudaMemcpyDeviceToDevice || size <= LARGEST_REAL_FILL) {
    memmove(to, from, size);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  ++state().synchronisations;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  if (size <= LARGEST_REAL_FILL) {
    memset(to, value, size);
  }
  return cudaSuccess;
}

}  // extern "C"
