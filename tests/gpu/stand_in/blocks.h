// The blocks that all the allocators hand out.

#pragma once

#include "state.h"

namespace stand_in {

// Gives addresses for a card's memory without counting them against any card, or null.
char* map_card_memory(size_t size);

// Takes a block for the current card. It fails when that card has no room.
cudaError_t allocate(void** address, size_t size, Source source);

void release(void* address);

// Gives what a card's pool has reserved and does not use back to the card, but lets it keep that many bytes.
void trim(Pool& pool, size_t bytes_to_keep);

}  // namespace stand_in
