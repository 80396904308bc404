// In a CUDA graph, a kernel can ask to start as soon as the one before it has started. That kernel need not
// know, and whatever follows still sees finished results, so unlike early launch this is safe beside any
// other library.
#pragma once

#include "info/errors.cuh"

#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#endif

namespace quantops::cuda {

// The node that a capturing stream's next one will follow, if that is a single one, by an ordinary edge.
inline cudaGraphNode_t only_predecessor(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
  if (!succeeded(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count)) ||
      status != cudaStreamCaptureStatusActive || count != 1)
    return nullptr;
  const bool is_ordinary = edges == nullptr || (edges->type == cudaGraphDependencyTypeDefault &&
                                                edges->from_port == cudaGraphKernelNodePortDefault);
  return is_ordinary ? nodes[0] : nullptr;
}

// Whether blocks can wait beside this node. It has to be a kernel. One of lower priority could lose its place
// to them, and cooperative kernels and NCCL's, which have a memory domain of their own, wait for others
// themselves.
inline bool allows_early_start(cudaGraphNode_t node, cudaStream_t stream) {
  cudaGraphNodeType type;
  if (!succeeded(cudaGraphNodeGetType(node, &type)) || type != cudaGraphNodeTypeKernel) return false;
  cudaLaunchAttributeValue priority, cooperative, domain;
  int own_priority = 0;
  return succeeded(cudaGraphKernelNodeGetAttribute(node, cudaLaunchAttributePriority, &priority)) &&
         succeeded(cudaGraphKernelNodeGetAttribute(node, cudaLaunchAttributeCooperative, &cooperative)) &&
         succeeded(cudaGraphKernelNodeGetAttribute(node, cudaLaunchAttributeMemSyncDomain, &domain)) &&
         succeeded(cudaStreamGetPriority(stream, &own_priority)) && priority.priority <= own_priority &&
         cooperative.cooperative == 0 && domain.memSyncDomain == cudaLaunchMemSyncDomainDefault;
}

// Makes the stream's next node follow `node` alone, from its launch or from its end.
inline bool follow(cudaGraphNode_t node, cudaStream_t stream, bool from_launch) {
  cudaGraphEdgeData edge = {};
  if (from_launch) {
    edge.from_port = cudaGraphKernelNodePortLaunchCompletion;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
  return succeeded(
      cudaStreamUpdateCaptureDependencies(stream, &node, &edge, 1, cudaStreamSetCaptureDependencies));
}

}  // namespace quantops::cuda
