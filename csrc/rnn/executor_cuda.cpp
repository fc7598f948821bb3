// The GPU's executor: it plans a path, calls cuBLAS and launches the kernels.
#include <ATen/Context.h>
#include <ATen/DeviceGuard.h>
#include <ATen/cuda/CUDAEvent.h>

#include <array>
#include <mutex>
#include <unordered_map>

#include "common/blas_cuda.h"
#include "common/context_cuda.h"
#include "rnn/cuda/choice.h"
#include "rnn/cuda/launchers.h"
#include "rnn/cuda/paths.h"
#include "rnn/cuda/staging.h"
#include "rnn/executor.h"
#include "rnn/timing_cuda.h"

namespace highway_ext::rnn::on_gpu {
namespace {

using cuda::Pass;
using cuda::Path;

// Each stream keeps one partner, so that a layer meets no more of the user's streams than that.
c10::cuda::CUDAStream partner_of(c10::cuda::CUDAStream stream) {
  static std::unordered_map<c10::cuda::CUDAStream, c10::cuda::CUDAStream> partners;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const auto found = partners.find(stream);
  if (found != partners.end()) return found->second;
  const auto partner = c10::cuda::getStreamFromPool(stream.priority(), stream.device_index());
  return partners.emplace(stream, partner).first->second;
}

bool has_aligned_rows(const Matrix& matrix) {
  const int64_t bytes = (matrix.row_stride | matrix.columns) * size_of(matrix.dtype);
  return (reinterpret_cast<uintptr_t>(matrix.data) | bytes) % 16 == 0;
}

cuda::DirectFactors factors_of(const Matrix& weight, const Matrix& operand) {
  return {weight.data, operand.data, operand.row_stride, static_cast<int>(weight.columns),
          has_aligned_rows(weight) && has_aligned_rows(operand.part(0, weight.columns))};
}

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(Pass pass, const Layer& layer, const cuda::Plan& plan, int64_t ways)
      : pass_(pass),
        layer_(layer),
        plan_(plan),
        pairs_(ways == 2 && cuda::run_side_by_side(plan, layer)) {}

  GpuExecutor(const GpuExecutor&) = delete;
  GpuExecutor& operator=(const GpuExecutor&) = delete;

  // After an error, the pass's memory must still not be reused before the side stream is done.
  ~GpuExecutor() override {
    try {
      wait_for_side();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the first error is on its way.
    }
  }

  bool projects() const override { return plan_.path == Path::kDirect; }
  bool pairs() const override { return pairs_; }

  void reserve(Scratch& scratch) override {
    if (is_persistent(plan_.path) || (projects() && layer_.steps == 1 && layer_.mask == nullptr)) {
      return;
    }
    const int64_t batch = layer_.batch, padded = layer_.padded, all = layer_.cell.gates * padded;
    const bool forward = pass_ == Pass::kForward;
    operands_ = forward ? scratch.matrix(2 * batch, padded) : scratch.matrix(batch, all);
    if (!projects()) sums_ = scratch.matrix(batch, forward ? all : padded, scratch.acc_dtype());
    buffers_ = {.carried = scratch.matrix(batch, padded, scratch.acc_dtype()).data,
                .operands = operands_.data,
                .stride = batch * padded * size_of(layer_.dtype),
                .sums = sums_.data};
  }

  Recurrence prepare(const Source& weight_hh, Scratch& scratch, Spare spare) override {
    if (projects()) return {.weight_hh = scratch.contiguous(weight_hh)};
    if (!is_persistent(plan_.path)) {
      return {.weight_hh = scratch.padded(weight_hh, layer_.padded, layer_.padded)};
    }
    std::byte* fragments = scratch.borrow(cuda::fragment_bytes(layer_), spare);
    return {weight_hh.as_matrix(), scratch.borrow(cuda::exchange_bytes(plan_), spare), fragments};
  }

  Matrix take_bias_terms(Scratch& scratch) override {
    if (!is_persistent(plan_.path)) return {};
    return scratch.matrix(cuda::bias_term_rows(plan_), int64_t{layer_.cell.blocks} * layer_.padded,
                          Dtype::kFloat32);
  }

  void stage(const Staging& staging, at::ArrayRef<Recurrence> recurrences) override {
    std::vector<cuda::Packing> packings;
    for (const Recurrence& each : recurrences) {
      if (each.fragments == nullptr) continue;
      packings.push_back(
          cuda::packing_for(pass_, layer_, plan_, each.weight_hh, workspace_of(each)));
    }
    if (staging.copies.empty() && staging.sums.empty() && packings.empty()) return;
    cuda::stage(staging, packings, layer_.dtype, stream_);
  }

  void drop(const Dropout& job) override { cuda::drop(job, stream_); }

  void multiply(const Matrix& left, const Matrix& right, const Matrix& product,
                bool adds) override {
    blas().multiply(left, right, product, adds);
  }

  void recur(ForwardArgs args, const Recurrence& recurrence,
             const Projection& projection) override {
    if (is_persistent(plan_.path)) {
      constexpr std::array kKernels{cuda::cluster_forward, cuda::grid_forward, cuda::bulk_forward};
      return kKernels.at(static_cast<int>(plan_.path))(args, plan_, workspace_of(recurrence),
                                                       stream_);
    }
    for (int step = 0; step < layer_.steps; ++step) {
      const Matrix operand = step == 0 ? first_operand(args) : operand_of(step);
      if (projects()) {
        const cuda::DirectStep direct{factors_of(projection.weight_ih, projection.input),
                                      factors_of(recurrence.weight_hh, operand), step};
        cuda::direct_step(args, plan_, buffers_, direct, stream_);
        continue;
      }
      if (operand.data != nullptr) {
        multiply(operand, recurrence.weight_hh.transposed(), sums_, /*adds=*/false);
      }
      cuda::forward_step(args, buffers_, step, stream_);
    }
  }

  void recur(BackwardArgs args, const Recurrence& recurrence, const Matrix& bias_terms) override {
    if (is_persistent(plan_.path)) {
      constexpr std::array kKernels{cuda::cluster_backward, cuda::grid_backward,
                                    cuda::bulk_backward};
      return kKernels.at(static_cast<int>(plan_.path))(
          args, plan_, workspace_of(recurrence), static_cast<float*>(bias_terms.data), stream_);
    }
    for (int step = layer_.steps - 1; step >= 0; --step) {
      cuda::backward_step(args, buffers_, step, stream_);
      if (step == 0 && !args.wants_state) return;
      multiply(operands_, recurrence.weight_hh, sums_, /*adds=*/false);
    }
    cuda::backward_step(args, buffers_, -1, stream_);
  }

  void fork() override {
    if (!pairs_) return;
    if (!side_) blas().reserve_side();
    side_ = partner_of(main_);
    event_.record(main_);
    event_.block(*side_);
    is_forked_ = true;
  }

  void divert() override {
    if (is_forked_) blas().divert(stream_ = *side_);
  }

  void join() override {
    if (is_forked_) blas().divert(std::nullopt);
    wait_for_side();
  }

 private:
  Blas& blas() { return blas_ ? *blas_ : blas_.emplace(allows_tf32()); }

  cuda::Workspace workspace_of(const Recurrence& recurrence) const {
    return cuda::workspace_in(recurrence.exchange, recurrence.fragments, plan_);
  }

  void wait_for_side() {
    if (!std::exchange(is_forked_, false)) return;
    stream_ = main_;
    event_.record(*side_);
    event_.block(main_);
  }

  Matrix operand_of(int step) const {
    return {buffers_.operand_of(step), layer_.dtype, layer_.batch, layer_.padded, layer_.padded};
  }

  // That is h_0 itself if it can be, which saves a launch.
  Matrix first_operand(const ForwardArgs& args) const {
    const Matrix h_0{const_cast<void*>(args.h_0), layer_.dtype, layer_.batch, layer_.hidden,
                     layer_.hidden};
    const bool fits = projects() || (layer_.hidden == layer_.padded && has_aligned_rows(h_0));
    if (args.h_0 == nullptr || (fits && args.layer.mask == nullptr)) return h_0;
    cuda::forward_step(args, buffers_, -1, stream_);
    return operand_of(0);
  }

  const Pass pass_;
  const Layer layer_;
  const cuda::Plan plan_;
  const bool pairs_;
  const c10::cuda::CUDAStream main_ = c10::cuda::getCurrentCUDAStream();
  cudaStream_t stream_ = main_;
  std::optional<c10::cuda::CUDAStream> side_;
  bool is_forked_ = false;
  at::cuda::CUDAEvent event_;
  std::optional<Blas> blas_;
  Matrix operands_{}, sums_{};
  cuda::StepBuffers buffers_{};
};

}  // namespace

constexpr std::array kDtypeNames{"float16", "bfloat16", "float32", "float64"};

void execute(bool backward, const Layer& layer, int64_t ways,
             c10::function_ref<void(Executor&)> pass) {
  const Pass kind = backward ? Pass::kBackward : Pass::kForward;
  const auto run = [&](const cuda::Plan& plan) {
    GpuExecutor executor(kind, layer, plan, ways);
    pass(executor);
  };
  const std::optional<cuda::Plan> chosen = cuda::choose_plan(
      kind, layer, cuda::current_target(allows_tf32(), ways == 2),
      [&](const auto& candidates) { return pick_plan(candidates, kind, layer, ways, run); });
  TORCH_CHECK_NOT_IMPLEMENTED(chosen, "HighwayLSTM: the forced path cannot run hidden size ",
                              layer.hidden, " in ", kDtypeNames.at(static_cast<int>(layer.dtype)),
                              " on this card");
  try {
    run(*chosen);
  } catch (const OutOfResources&) {
    const std::optional<cuda::Plan> fallback = cuda::fallback_plan(kind);
    if (!fallback) throw;
    TORCH_WARN_ONCE("HighwayLSTM: this CUDA context has no room for a persistent kernel of ",
                    chosen->replicas * chosen->blocks,
                    " blocks, so such layers take the slower stepwise path");
    run(*fallback);
  }
}

at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps) {
  at::Tensor narrowed = lengths.new_empty(lengths.sizes(), at::kInt);
  cuda::narrow_lengths(
      {lengths.const_data_ptr<double>(), narrowed.data_ptr<int32_t>(), lengths.numel(), steps},
      current_stream());
  return narrowed;
}

bool allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::RNN); }

bool suits_the_card(at::Device device, const Layer& layer) {
  const c10::DeviceGuard device_guard(device);
  if (current_device().tier != Tier::kBasic) return true;
  const cuda::Target target = cuda::current_target(allows_tf32(), false);
  const auto is_persistent_in = [&](Pass pass) {
    return is_persistent(cuda::candidate_plans(pass, layer, target).front().path);
  };
  return is_persistent_in(Pass::kForward) && is_persistent_in(Pass::kBackward);
}

}  // namespace highway_ext::rnn::on_gpu
