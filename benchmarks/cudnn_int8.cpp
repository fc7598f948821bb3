// cuDNN's int8 convolution, which PyTorch does not reach, behind a C interface for ctypes.
//
// `find_engines` lists every way that cuDNN offers to run a layer, and `run_engine` runs one.
#include <cudnn.h>

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

struct Problem {
  int batch, inputs, size, outputs, filter, stride, groups, output_size;
  float multiplier;
  void *input, *weight, *output, *workspace;
  size_t workspace_bytes;
};

namespace {

using Descriptor = cudnnBackendDescriptor_t;
using Integers = std::vector<int64_t>;

struct Engine {
  bool channels_last;  // or else in cuDNN's own layout, 32 channels at a time
  std::function<cudnnStatus_t()> run;
};

std::vector<Engine> engines;

cudnnHandle_t handle() {
  static cudnnHandle_t made = nullptr;
  if (!made) cudnnCreate(&made);
  return made;
}

// The descriptors are few and small, and last until the process ends.
class Builder {
 public:
  explicit Builder(cudnnBackendDescriptorType_t type) {
    cudnnBackendCreateDescriptor(type, &built_);
  }

  template <typename T>
  Builder& with(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    cudnnBackendSetAttribute(built_, name, type, 1, &value);
    return *this;
  }

  template <typename T>
  Builder& with(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                const std::vector<T>& values) {
    cudnnBackendSetAttribute(built_, name, type, static_cast<int64_t>(values.size()),
                             values.data());
    return *this;
  }

  Builder& with(cudnnBackendAttributeName_t name, const Integers& values) {
    return with(name, CUDNN_TYPE_INT64, values);
  }

  Builder& with(cudnnBackendAttributeName_t name, Descriptor part) {
    return with(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part);
  }

  // Null if cuDNN refuses it.
  Descriptor finish() {
    return cudnnBackendFinalize(built_) == CUDNN_STATUS_SUCCESS ? built_ : nullptr;
  }

 private:
  Descriptor built_ = nullptr;
};

Descriptor describe_tensor(int64_t id, int64_t count, int64_t channels, int64_t size) {
  return Builder(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, Integers{id})
      .with(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_INT8)
      .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Integers{16})
      .with(CUDNN_ATTR_TENSOR_DIMENSIONS, Integers{count, channels, size, size})
      .with(CUDNN_ATTR_TENSOR_STRIDES,
            Integers{channels * size * size, 1, channels * size, channels})
      .finish();
}

Descriptor describe_graph(const Problem& p) {
  const Integers padding(2, p.filter / 2);
  Descriptor convolution =
      Builder(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .with(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Integers{2})
          .with(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Integers(2, p.stride))
          .with(CUDNN_ATTR_CONVOLUTION_DILATIONS, Integers(2, 1))
          .with(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding)
          .with(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding)
          .with(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_INT32)
          .with(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
                CUDNN_CROSS_CORRELATION)
          .finish();
  Descriptor operation =
      Builder(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
          .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, convolution)
          .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                describe_tensor('x', p.batch, p.inputs, p.size))
          .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                describe_tensor('w', p.outputs, p.inputs / p.groups, p.filter))
          .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                describe_tensor('y', p.batch, p.outputs, p.output_size))
          .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, p.multiplier)
          .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F)
          .finish();
  return Builder(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle())
      .with(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
      .finish();
}

std::vector<Descriptor> suggested_configurations(Descriptor graph, cudnnBackendHeurMode_t mode) {
  constexpr int64_t kMost = 32;
  Descriptor heuristics = Builder(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                              .with(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                              .with(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
                              .finish();
  if (!heuristics) return {};
  std::vector<Descriptor> found(kMost);
  for (Descriptor& slot : found)
    cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &slot);
  int64_t count = 0;
  cudnnBackendGetAttribute(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                           kMost, &count, found.data());
  found.resize(count < kMost ? count : kMost);
  return found;
}

void add_graph_engines(const Problem& p) {
  Descriptor graph = describe_graph(p);
  if (!graph) return;
  Descriptor buffers =
      Builder(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
          .with(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Integers{'x', 'w', 'y'})
          .with(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                std::vector{p.input, p.weight, p.output})
          .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, p.workspace)
          .finish();
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_B}) {
    for (Descriptor configuration : suggested_configurations(graph, mode)) {
      Descriptor plan = Builder(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                            .with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle())
                            .with(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
                            .finish();
      if (!plan) continue;
      int64_t needed = 0, count = 0;
      cudnnBackendGetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                               &count, &needed);
      if (static_cast<size_t>(needed) > p.workspace_bytes) continue;
      engines.push_back({true, [=] { return cudnnBackendExecute(handle(), plan, buffers); }});
    }
  }
}

void add_legacy_engines(const Problem& p, bool channels_last) {
  const auto layout = channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW_VECT_C;
  const auto type = channels_last ? CUDNN_DATA_INT8 : CUDNN_DATA_INT8x32;
  cudnnTensorDescriptor_t input = nullptr, output = nullptr;
  cudnnFilterDescriptor_t weight = nullptr;
  cudnnConvolutionDescriptor_t convolution = nullptr;
  const std::array statuses{
      cudnnCreateTensorDescriptor(&input), cudnnCreateTensorDescriptor(&output),
      cudnnCreateFilterDescriptor(&weight), cudnnCreateConvolutionDescriptor(&convolution),
      cudnnSetTensor4dDescriptor(input, layout, type, p.batch, p.inputs, p.size, p.size),
      cudnnSetTensor4dDescriptor(output, layout, type, p.batch, p.outputs, p.output_size,
                                 p.output_size),
      cudnnSetFilter4dDescriptor(weight, type, layout, p.outputs, p.inputs / p.groups, p.filter,
                                 p.filter),
      cudnnSetConvolution2dDescriptor(convolution, p.filter / 2, p.filter / 2, p.stride, p.stride,
                                      1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_INT32),
      cudnnSetConvolutionGroupCount(convolution, p.groups),
      cudnnSetConvolutionMathType(convolution, CUDNN_TENSOR_OP_MATH),
      // As if the weights had been reordered once, ahead of time.
      cudnnSetConvolutionReorderType(convolution,
                                     channels_last ? CUDNN_DEFAULT_REORDER : CUDNN_NO_REORDER)};
  for (const cudnnStatus_t status : statuses) {
    if (status != CUDNN_STATUS_SUCCESS) return;
  }
  for (const auto algorithm : {CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
                               CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM}) {
    const auto run = [=] {
      const float keep = 0;
      return cudnnConvolutionForward(handle(), &p.multiplier, input, p.input, weight, p.weight,
                                     convolution, algorithm, p.workspace, p.workspace_bytes, &keep,
                                     output, p.output);
    };
    engines.push_back({channels_last, run});
  }
}

}  // namespace

extern "C" {

// Returns how many there are.
int find_engines(const Problem* problem) {
  engines.clear();
  add_graph_engines(*problem);
  add_legacy_engines(*problem, true);
  add_legacy_engines(*problem, false);
  return static_cast<int>(engines.size());
}

int is_channels_last(int engine) { return engines.at(engine).channels_last ? 1 : 0; }

// Returns 0 if it ran.
int run_engine(int engine, cudaStream_t stream) {
  cudnnSetStream(handle(), stream);
  return engines.at(engine).run();
}
}
