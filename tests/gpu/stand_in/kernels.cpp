// What is asked about kernels before they are launched. The answers let every launch go ahead.

#include "state.h"

using namespace stand_in;

constexpr int THREADS_PER_BLOCK = 1024;
constexpr int REGISTERS = 32;
constexpr int ARCHITECTURE = 80;

extern "C" {

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  found->maxThreadsPerBlock = THREADS_PER_BLOCK;
  found->ptxVersion = ARCHITECTURE;
  found->binaryVersion = ARCHITECTURE;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

CUresult cuModuleLoad(CUmodule* module, const char*) {
  *module = new_handle<CUmodule>();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = new_handle<CUmodule>();
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = new_handle<CUfunction>();
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) {
    *value = THREADS_PER_BLOCK;
  } else if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) {
    *value = REGISTERS;
  }
  return CUDA_SUCCESS;
}

}  // extern "C"
