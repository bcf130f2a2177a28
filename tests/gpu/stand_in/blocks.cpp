// Where blocks lie on the host, and how they count against a card.

#include "blocks.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace stand_in {

// A pool grows and shrinks in whole steps, so that it reserves more than it uses, as a real one does.
constexpr size_t POOL_STEP = 32 * MIB;

static size_t in_whole_steps(size_t bytes) {
  return (bytes + POOL_STEP - 1) / POOL_STEP * POOL_STEP;
}

static char* map(size_t size, int flags, int file) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
  return address == MAP_FAILED ? nullptr : static_cast<char*>(address);
}

// A card's memory is a file, so that what is copied there does not count as the process's own memory. The file is
// sparse and has no name, so only written pages take room on the disk, and they go when the block or the process does.
// It is in /var/tmp because /tmp is often kept in memory.
char* map_card_memory(size_t size) {
  const int file = open("/var/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (file < 0) {
    return nullptr;
  }
  char* address = ftruncate(file, size) == 0 ? map(size, MAP_SHARED, file) : nullptr;
  close(file);
  return address;
}

// Pinned memory is resident from the start.
static char* map_pinned_memory(size_t size) {
  return map(size, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1);
}

static size_t pool_growth(const Pool& pool, size_t size) {
  return remainder(in_whole_steps(pool.used.now + size), pool.reserved.now);
}

static bool has_room(const Card& card, size_t size, Source source) {
  if (source == Source::pinned_host) {
    return true;
  }
  const size_t needed = source == Source::pool ? pool_growth(card.pool, size) : size;
  return needed <= card.free_bytes();
}

cudaError_t allocate(void** address, size_t size, Source source) {
  std::lock_guard held(state().lock);
  Card& card = use_current_card();
  *address = nullptr;
  if (size == 0) {
    return cudaSuccess;
  }
  if (!has_room(card, size, source)) {
    return cudaErrorMemoryAllocation;
  }
  char* block = source == Source::pinned_host ? map_pinned_memory(size) : map_card_memory(size);
  if (!block) {
    return cudaErrorMemoryAllocation;
  }
  if (source == Source::card) {
    card.allocated += size;
  } else if (source == Source::pool) {
    card.pool.reserved.set(card.pool.reserved.now + pool_growth(card.pool, size));
    card.pool.used.set(card.pool.used.now + size);
  }
  state().blocks[block] = {size, source, current_index};
  *address = block;
  return cudaSuccess;
}

void release(void* address) {
  std::lock_guard held(state().lock);
  use_current_card();  // torch frees a null pointer in order to start a context.
  const auto found = state().blocks.find(static_cast<char*>(address));
  if (found == state().blocks.end()) {
    return;
  }
  const Block block = found->second;
  Card& card = state().cards[block.card];
  if (block.source == Source::card) {
    card.allocated -= block.size;
  } else if (block.source == Source::pool) {
    card.pool.used.set(card.pool.used.now - block.size);
  }
  munmap(address, block.size);
  state().blocks.erase(found);
}

void trim(Pool& pool, size_t bytes_to_keep) {
  std::lock_guard held(state().lock);
  const size_t kept = std::clamp(bytes_to_keep, pool.used.now, pool.reserved.now);
  pool.reserved.set(in_whole_steps(kept));
}

}  // namespace stand_in
