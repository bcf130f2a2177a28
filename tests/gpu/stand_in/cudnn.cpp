// cuDNN's convolutions, through the graph API that torch uses by default, and its batch norm.
//
// For a convolution, torch describes tensors, an operation on them, a graph of that operation, an engine for the graph
// and a plan for the engine. Each descriptor is made from the one before, so the size of the largest tensor is handed
// along that chain, and becomes the plan's workspace.

#include <cudnn.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "state.h"

using namespace stand_in;

namespace {

// Real workspaces depend on the engine. Half of a float32 tensor is large enough to show in torch's peak.
constexpr int64_t WORKSPACE_BYTES_PER_ELEMENT = 2;

struct Descriptor {
  int64_t largest_tensor = 0;  // It is counted in elements.
};

Descriptor& behind(cudnnBackendDescriptor_t handle) {
  return *reinterpret_cast<Descriptor*>(handle);
}

// Writes the one value of an attribute, and tells how many values it has.
int64_t answer(const Descriptor& asked, cudnnBackendAttributeName_t name, void* value) {
  int64_t unwanted = 0;
  int64_t& number = value ? *static_cast<int64_t*>(value) : unwanted;
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
    case CUDNN_ATTR_ENGINECFG_ENGINE:
      // The caller has made an empty descriptor, which is to be filled.
      if (value) {
        behind(*static_cast<cudnnBackendDescriptor_t*>(value)) = asked;
      }
      return 1;
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT:
      number = 1;
      return 1;
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
      number = 0;
      return 1;
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      number = asked.largest_tensor * WORKSPACE_BYTES_PER_ELEMENT;
      return 1;
    default:
      // The engine has no knobs, and no notes that would make torch pass it over.
      return 0;
  }
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new_handle<cudnnHandle_t>();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) {
  *stream = nullptr;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* handle) {
  *handle = reinterpret_cast<cudnnBackendDescriptor_t>(new Descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  delete reinterpret_cast<Descriptor*>(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(
    cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
    const void* values) {
  int64_t& largest = behind(handle).largest_tensor;
  if (name == CUDNN_ATTR_TENSOR_DIMENSIONS) {
    const auto* sides = static_cast<const int64_t*>(values);
    largest = std::accumulate(sides, sides + count, int64_t{1}, std::multiplies());
  } else if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    const auto* parts = static_cast<const cudnnBackendDescriptor_t*>(values);
    for (int64_t index = 0; index < count; ++index) {
      largest = std::max(largest, behind(parts[index]).largest_tensor);
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(
    cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t, int64_t room,
    int64_t* count, void* values) {
  // Callers ask once with no room, in order to learn the count.
  const int64_t found = answer(behind(handle), name, room > 0 ? values : nullptr);
  if (count) {
    *count = found;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  return cudnnStatus_t(state().next_convolution_status.exchange(CUDNN_STATUS_SUCCESS));
}

// Batch norm needs no memory beyond its tensors here, but torch allocates whatever these three leave in `size`.

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t, size_t* size) {
  *size = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnActivationDescriptor_t, size_t* size) {
  *size = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnActivationDescriptor_t, cudnnTensorDescriptor_t,
    size_t* size) {
  *size = 0;
  return CUDNN_STATUS_SUCCESS;
}

// Recurrent layers and the CTC loss are refused at their first call. Later ones would leave sizes unwritten.

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t*) {
  return CUDNN_STATUS_NOT_SUPPORTED;
}

cudnnStatus_t cudnnCreateCTCLossDescriptor(cudnnCTCLossDescriptor_t*) {
  return CUDNN_STATUS_NOT_SUPPORTED;
}

}  // extern "C"
