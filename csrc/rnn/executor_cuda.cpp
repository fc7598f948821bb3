// The GPU's executor: it plans a path, and launches the kernels.
#include <ATen/Context.h>
#include <ATen/DeviceGuard.h>

#include <array>

#include "common/context_cuda.h"
#include "rnn/cuda/choice.h"
#include "rnn/cuda/launchers.h"
#include "rnn/cuda/paths.h"
#include "rnn/cuda/staging.h"
#include "rnn/executor.h"
#include "rnn/lanes_cuda.h"
#include "rnn/multiplier_cuda.h"
#include "rnn/stepper_cuda.h"
#include "rnn/timing_cuda.h"

namespace highway_ext::rnn::on_gpu {
namespace {

using cuda::Pass;
using cuda::Path;

Pass pass_of(const Workload& workload) {
  return workload.backward ? Pass::kBackward : Pass::kForward;
}

Wavefront wavefront_for(const Workload& workload, const cuda::Plan& plan) {
  if (workload.overlapping == 1 || !plan.runs_in_chunks()) return {};
  if (const auto forced = forced_wavefront(workload.overlapping)) return *forced;
  const Layer& layer = workload.layer;
  const Device& device = current_device();
  return plan_wavefront(workload.overlapping, cuda::launches_at_once(plan, device), layer.steps,
                        cuda::step_microseconds(plan, pass_of(workload), layer, device));
}

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(const Workload& workload, const cuda::Plan& plan, bool tf32)
      : pass_(pass_of(workload)),
        layer_(workload.layer),
        plan_(plan),
        pairs_(workload.ways == 2 && cuda::run_side_by_side(plan, layer_)),
        wavefront_(wavefront_for(workload, plan)),
        multiplier_(layer_.dtype, tf32, pairs_ ? 2 : wavefront_.lanes, wavefront_.lanes > 1),
        stepper_(pass_, layer_, plan_, multiplier_) {}

  bool projects() const override { return plan_.path == Path::kDirect; }
  bool pairs() const override { return pairs_; }
  Wavefront wavefront() const override { return wavefront_; }

  void reserve(Scratch& scratch) override {
    if (!is_persistent(plan_.path)) stepper_.reserve(scratch);
  }

  Recurrence prepare(const Source& weight_hh, const Source& weight_hr, Scratch& scratch,
                     Spare spare) override {
    if (!is_persistent(plan_.path)) return stepper_.prepare(weight_hh, weight_hr, scratch);
    if (plan_.path == Path::kRow) {
      const Matrix padded = scratch.padded(weight_hh, layer_.padded, layer_.padded);
      return {.packed = static_cast<std::byte*>(padded.data)};
    }
    std::byte* packed = scratch.borrow(cuda::packed_bytes(plan_, layer_), spare);
    return {weight_hh.as_matrix(), weight_hr.as_matrix(),
            scratch.borrow(cuda::exchange_bytes(plan_, layer_), spare), packed};
  }

  int64_t bias_term_rows() const override {
    return is_persistent(plan_.path) ? cuda::bias_term_rows(plan_) : 0;
  }

  void stage(const Staging& staging, at::ArrayRef<Recurrence> recurrences) override {
    cuda::WeightJobs jobs;
    for (const Recurrence& each : recurrences) {
      if (!is_persistent(plan_.path) || plan_.path == Path::kRow) break;
      cuda::add_weight_jobs(pass_, layer_, plan_, {each.weight_hh, each.weight_hr},
                            workspace_of(each), jobs);
    }
    if (staging.copies.empty() && staging.sums.empty() && jobs.packings.empty()) return;
    cuda::stage(staging, jobs, layer_.dtype, lanes_.stream());
  }

  void drop(const Dropout& job) override { cuda::drop(job, lanes_.stream()); }

  void multiply(const Matrix& left, const Matrix& right, const Matrix& product,
                bool adds) override {
    multiplier_.multiply(left, right, product, adds);
  }

  void recur(ForwardArgs args, const Recurrence& recurrence, const InputFactors& input) override {
    if (!is_persistent(plan_.path)) return stepper_.recur(args, recurrence, input);
    constexpr std::array kKernels{cuda::row_forward,  cuda::block_forward, cuda::cluster_forward,
                                  cuda::grid_forward, cuda::bulk_forward,  cuda::tiled_forward};
    kKernels.at(static_cast<int>(plan_.path))(args, plan_, workspace_of(recurrence),
                                              lanes_.stream());
  }

  void recur(BackwardArgs args, const Recurrence& recurrence, const Matrix& bias_terms) override {
    if (!is_persistent(plan_.path)) return stepper_.recur(args, recurrence);
    constexpr std::array kKernels{cuda::row_backward,  cuda::block_backward, cuda::cluster_backward,
                                  cuda::grid_backward, cuda::bulk_backward,  cuda::tiled_backward};
    kKernels.at(static_cast<int>(plan_.path))(args, plan_, workspace_of(recurrence),
                                              static_cast<float*>(bias_terms.data),
                                              lanes_.stream());
  }

  void fork(int lanes) override {
    if (lanes == 1) return;
    multiplier_.blas();
    lanes_.fork(lanes);
  }

  void enter(int lane) override {
    if (!lanes_.is_forked()) return;
    lanes_.enter(lane);
    multiplier_.divert(lane, lanes_.stream());
  }

  void follow() override { lanes_.follow(); }

  void join() override {
    enter(0);
    lanes_.join();
  }

 private:
  cuda::Workspace workspace_of(const Recurrence& recurrence) const {
    return cuda::workspace_in(recurrence.exchange, recurrence.packed, plan_);
  }

  const Pass pass_;
  const Layer layer_;
  const cuda::Plan plan_;
  const bool pairs_;
  const Wavefront wavefront_;
  Multiplier multiplier_;
  Stepper stepper_;
  Lanes lanes_;  // It ends first, and so waits for the lanes before their workspaces are freed.
};

}  // namespace

constexpr std::array kDtypeNames{"float16", "bfloat16", "float32", "float64"};

void execute(const Workload& workload, c10::function_ref<void(Executor&)> pass) {
  const Layer& layer = workload.layer;
  const bool tf32 = allows_tf32(workload.follows_matmul);
  const auto run = [&](const cuda::Plan& plan) {
    GpuExecutor executor(workload, plan, tf32);
    pass(executor);
  };
  const std::optional<cuda::Plan> chosen = cuda::choose_plan(
      pass_of(workload), layer, cuda::current_target(tf32, workload.ways == 2),
      [&](const auto& candidates) { return pick_plan(candidates, workload, run); });
  TORCH_CHECK_NOT_IMPLEMENTED(chosen, "HighwayLSTM: the forced path cannot run hidden size ",
                              layer.hidden, " in ", kDtypeNames.at(static_cast<int>(layer.dtype)),
                              " on this card");
  try {
    run(*chosen);
  } catch (const OutOfResources&) {
    const std::optional<cuda::Plan> fallback = cuda::fallback_plan(pass_of(workload));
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

bool allows_tf32(bool follows_matmul) {
  if (!follows_matmul) return at::globalContext().allowTF32CuDNN(at::Float32Op::RNN);
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

bool suits_the_card(at::Device device, const Layer& layer) {
  const c10::DeviceGuard device_guard(device);
  const cuda::Target target = cuda::current_target(allows_tf32(), false);
  const Tier tier = target.device.tier;
  const bool is_strict = layer.dtype == Dtype::kFloat32 && !target.tf32 && layer.steps > kFewSteps;
  if (layer.proj_size == 0 && tier >= (is_strict ? Tier::kHopper : Tier::kAmpere)) return true;
  const auto is_persistent_in = [&](Pass pass) {
    return is_persistent(cuda::candidate_plans(pass, layer, target).front().path);
  };
  return is_persistent_in(Pass::kForward) && is_persistent_in(Pass::kBackward);
}

}  // namespace highway_ext::rnn::on_gpu
