// The capture of CUDA graphs. Nothing is recorded, but torch's allocator has to know which streams are capturing.

#include "state.h"

using namespace stand_in;

// A capture's number also serves as the handle of its graph. It is 0 for a stream that is not capturing.
static unsigned long long capture_on(cudaStream_t stream) {
  std::lock_guard held(state().lock);
  const auto found = state().captures.find(stream);
  return found == state().captures.end() ? 0 : found->second;
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  std::lock_guard held(state().lock);
  state().captures[stream] = unique_number();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = capture_on(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependency_count) {
  const unsigned long long capture = capture_on(stream);
  if (id) {
    *id = capture;
  }
  if (graph) {
    *graph = reinterpret_cast<cudaGraph_t>(capture);
  }
  if (dependency_count) {
    *dependency_count = 0;
  }
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(capture_on(stream));
  std::lock_guard held(state().lock);
  state().captures.erase(stream);
  return cudaSuccess;
}

// torch warns of a graph that has no nodes.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t, unsigned long long) {
  *runnable = new_handle<cudaGraphExec_t>();
  return cudaSuccess;
}

}  // extern "C"
