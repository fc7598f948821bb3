// Picks the kernel, and keeps its plan for a tape.
#include <algorithm>

#include "int8/cuda/slabs.h"

namespace highway_ext::int8::cuda {

struct KeptPlan {
  CUtensorMap strips{};
  const std::byte* mapped = nullptr;  // the input that `strips` describes
  std::optional<HopperPlan> plan;
  bool is_planned = false;
};

namespace {

Kernel launch(const ConvolveArgs& args, const Layout& layout, const Context& context,
              KeptPlan& kept) {
  if (layout.kind == Kind::kStem) {
    convolve_stem(args, layout, context);
    return {layout.kind, context.device.tier};
  }
  if (layout.kind == Kind::kDepthwise) {
    convolve_depthwise(args, layout, context);
    return {layout.kind, Tier::kBasic};
  }
  const auto memory = layout.centres() ? sum_windows(args, layout, context) : nullptr;
  const auto* window_sums = static_cast<const int32_t*>(memory.get());
  if (context.device.tier == Tier::kHopper) {
    if (!kept.is_planned) kept.plan = plan_hopper(args, layout, context.device, context.columns);
    kept.is_planned = true;
    if (kept.plan) {
      if (kept.mapped != args.input.data) kept.strips = map_strips(args, layout, *kept.plan);
      kept.mapped = args.input.data;
      convolve_hopper(args, layout, *kept.plan, kept.strips, window_sums, context);
      return {layout.kind, Tier::kHopper};
    }
  }
  const Tier tier = std::min(context.device.tier, Tier::kAmpere);
  convolve_gathered(args, layout, tier, window_sums, context);
  return {layout.kind, tier};
}

// Returns the kernel that ran.
Kernel choose_and_launch(const ConvolveArgs& given, const Context& context, KeptPlan& kept) {
  ConvolveArgs args = given;
  for (TypedImages* images : {&args.input, &args.output, &args.residual})
    *images = with_usual_strides(*images);
  const Layout layout = layout_of(folded(args.filter));
  if (!needs_copies(args, layout)) return launch(args, layout, context, kept);
  Kernel kernel{};
  for_each_slab(args, layout, context, [&](const ConvolveArgs& slab) {
    KeptPlan own;
    kernel = launch(slab, layout, context, own);
  });
  return kernel;
}

}  // namespace

void convolve(const ConvolveArgs& args, const CudaContext& cuda_context) {
  const Context context(cuda_context);
  KeptPlan plan;
  record_kernel(choose_and_launch(args, context, plan));
  if (args.checks_sums) check_sums(args.prepared, context);
}

void convolve(const ConvolveArgs& args, const CudaContext& cuda_context,
              std::shared_ptr<KeptPlan>& kept) {
  const Context context(cuda_context);
  if (context.columns || context.cramped) return convolve(args, cuda_context);
  if (!kept) kept = std::make_shared<KeptPlan>();
  record_kernel(choose_and_launch(args, context, *kept));
}

}  // namespace highway_ext::int8::cuda
