// The few calls to cuBLAS whose results torch looks at.

#include "state.h"

using namespace stand_in;

constexpr int SUCCESS = 0;

extern "C" {

int cublasCreate_v2(void** handle) {
  *handle = new_handle<void*>();
  return SUCCESS;
}

int cublasLtCreate(void** handle) {
  return cublasCreate_v2(handle);
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found_count) {
  *found_count = 1;
  return SUCCESS;
}

}  // extern "C"
