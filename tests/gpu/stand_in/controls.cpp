// What tests call through ctypes.CDLL("libcuda.so.1"). None of these starts a context. README.md describes them.

#include "state.h"

using namespace stand_in;

extern "C" {

void card_set_size(size_t bytes) {
  state().card_size = bytes;
}

void card_set_others(size_t bytes) {
  std::lock_guard held(state().lock);
  state().cards[current_index].held_by_others = bytes;
}

void card_set_file_cache(size_t bytes) {
  std::lock_guard held(state().lock);
  state().file_cache = bytes;
}

void card_fail_cudnn(int status) {
  state().next_convolution_status = status;
}

long card_synchronisations() {
  return state().synchronisations;
}

}  // extern "C"
