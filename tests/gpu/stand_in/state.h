// What the cards hold, and the few helpers that the other files share.

#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>

namespace stand_in {

constexpr size_t MIB = 1 << 20;
constexpr size_t CONTEXT_BYTES = 520 * MIB;
constexpr int MOST_CARDS = 8;

// An amount, and the most that it has been since a reset.
struct Gauge {
  size_t now = 0;
  size_t peak = 0;

  void set(size_t bytes);
};

// The pool behind cudaMallocAsync. What it reserves is taken from the card, and what is used is a part of that.
struct Pool {
  Gauge reserved;
  Gauge used;
};

struct Card {
  bool has_context = false;
  size_t allocated = 0;  // This counts cudaMalloc and the driver's calls, but not the pool.
  size_t held_by_others = 0;
  Pool pool;

  size_t held_by_this_process() const;
  size_t free_bytes() const;
};

enum class Source { card, pool, pinned_host };

struct Block {
  size_t size;
  Source source;
  int card;
};

struct State {
  State();

  const int card_count;
  const bool is_integrated;
  std::atomic<size_t> card_size;
  std::atomic<long> synchronisations{0};
  std::atomic<int> next_convolution_status{0};

  // The lock guards everything below it, because torch calls from its backward and pinning threads too.
  std::mutex lock;
  size_t file_cache = 0;
  Card cards[MOST_CARDS];
  std::map<char*, Block> blocks;
  std::map<cudaStream_t, unsigned long long> captures;
};

State& state();

// CUDA keeps these two for each thread.
extern thread_local int current_index;
extern thread_local cudaError_t last_error;

// Gives the calling thread's card, and starts its context as most calls to the runtime do. Hold the lock.
Card& use_current_card();

// Subtracts without wrapping round, since a test may give away more memory than a card has.
size_t remainder(size_t whole, size_t part);

uintptr_t unique_number();

// Callers only compare handles and pass them back, so a handle needs nothing behind it.
template <class Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(unique_number());
}

}  // namespace stand_in
