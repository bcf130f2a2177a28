// NCCL for a single rank, since the real library needs a real driver. With one rank, a collective is a plain copy.
// NCCL's header needs parts of the CUDA toolkit that torch does not bring, so the few types are described here.

#include "state.h"

using namespace stand_in;

constexpr int SUCCESS = 0;
constexpr int INVALID_USAGE = 5;
// NCCL's types are numbered in this order: integers of 8, 32 and 64 bits, each signed and then unsigned, floats of 16,
// 32 and 64 bits, bfloat16, and two floats of 8 bits.
constexpr size_t ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

using Communicator = void*;

struct UniqueId {
  char bytes[128];
};

static int copy(const void* from, void* to, size_t count, int type) {
  cudaMemcpyAsync(to, from, count * ELEMENT_BYTES[type], cudaMemcpyDeviceToDevice, nullptr);
  return SUCCESS;
}

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  return SUCCESS;
}

// Several ranks are refused, because each would go on with its own values and never learn of the others.
int ncclCommInitRank(Communicator* communicator, int rank_count, UniqueId, int) {
  if (rank_count != 1) {
    return INVALID_USAGE;
  }
  *communicator = new_handle<Communicator>();
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator* communicator, int rank_count, UniqueId id, int rank, void*) {
  return ncclCommInitRank(communicator, rank_count, id, rank);
}

int ncclCommSplit(Communicator, int, int, Communicator* communicator, void*) {
  return ncclCommInitRank(communicator, 1, {}, 0);
}

int ncclCommGetAsyncError(Communicator, int* error) {
  *error = SUCCESS;
  return SUCCESS;
}

int ncclCommCount(Communicator, int* rank_count) {
  *rank_count = 1;
  return SUCCESS;
}

int ncclCommUserRank(Communicator, int* rank) {
  *rank = 0;
  return SUCCESS;
}

int ncclAllGather(const void* from, void* to, size_t count, int type, Communicator, cudaStream_t) {
  return copy(from, to, count, type);
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int, Communicator, cudaStream_t) {
  return copy(from, to, count, type);
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int, Communicator, cudaStream_t) {
  return copy(from, to, count, type);
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int, Communicator, cudaStream_t) {
  return copy(from, to, count, type);
}

}  // extern "C"
