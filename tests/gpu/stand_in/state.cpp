// The one state of the process, and the sums that follow from it.

#include "state.h"

#include <algorithm>
#include <cstdlib>

namespace stand_in {

static size_t setting(const char* name, size_t otherwise) {
  const char* text = getenv(name);
  return text ? strtoul(text, nullptr, 10) : otherwise;
}

State::State()
    : card_count(std::min<size_t>(setting("CARDS", 1), MOST_CARDS)),
      is_integrated(setting("CARD_IS_INTEGRATED", 0)),
      card_size(setting("CARD_MIB", 8192) * MIB) {}

State& state() {
  // It is never destroyed, because torch frees memory while the process exits.
  static State* const only = new State;
  return *only;
}

thread_local int current_index = 0;
thread_local cudaError_t last_error = cudaSuccess;

Card& use_current_card() {
  Card& card = state().cards[current_index];
  card.has_context = true;
  return card;
}

void Gauge::set(size_t bytes) {
  now = bytes;
  peak = std::max(peak, bytes);
}

size_t Card::held_by_this_process() const {
  return CONTEXT_BYTES + allocated + pool.reserved.now;
}

size_t Card::free_bytes() const {
  return remainder(remainder(state().card_size, held_by_others), held_by_this_process());
}

size_t remainder(size_t whole, size_t part) {
  return whole - std::min(whole, part);
}

uintptr_t unique_number() {
  // The numbers look like aligned addresses, and stay clear of the small ones that name CUDA's default streams.
  static std::atomic<uintptr_t> latest{0x1000};
  return latest += 16;
}

}  // namespace stand_in
