// NVML, which tells how much of a card is this process's. A card's handle is its index plus one, so it is never null.

#include <unistd.h>

#include <cstring>
#include <utility>

#include "state.h"

using namespace stand_in;

constexpr int SUCCESS = 0;
constexpr int NOT_SUPPORTED = 3;
constexpr int INSUFFICIENT_SIZE = 7;
// Linux gives out only lower numbers, so this one is never taken for a real process.
constexpr unsigned OTHER_PID = 1 << 22;

// This has the layout of nvmlProcessInfo_t.
struct Process {
  unsigned pid;
  unsigned long long used_bytes;
  unsigned gpu_instance = 0;
  unsigned compute_instance = 0;
};

extern "C" {

int nvmlInit() {
  return SUCCESS;
}

int nvmlInit_v2() {
  return SUCCESS;
}

int nvmlInitWithFlags(unsigned) {
  return SUCCESS;
}

int nvmlShutdown() {
  return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = CUDA_VERSION;
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = state().card_count;
  return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, long* handle) {
  *handle = uuid[strlen(uuid) - 1] - '0';
  return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, long* handle) {
  *handle = current_index + 1;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned* count, Process* processes) {
  std::lock_guard held(state().lock);
  const Card& card = state().cards[handle - 1];
  // Callers ask once with no room, in order to learn the count.
  const unsigned room = std::exchange(*count, card.held_by_others ? 2 : 1);
  if (room < *count) {
    return INSUFFICIENT_SIZE;
  }
  processes[0] = {unsigned(getpid()), card.held_by_this_process()};
  if (card.held_by_others) {
    processes[1] = {OTHER_PID, card.held_by_others};
  }
  return SUCCESS;
}

// torch insists that the following functions exist, but needs nothing from them.

int nvmlDeviceGetComputeRunningProcesses(long, unsigned* count, void*) {
  *count = 0;
  return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfoV() {
  return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return NOT_SUPPORTED;
}

}  // extern "C"
