// Picks the kernel, and keeps its plan for a tape.
#include <algorithm>

#include "int8/cuda/slabs.h"
#include "int8/cuda/tiles.h"
#include "int8/cuda/tuning.h"

namespace highway_ext::int8::cuda {

struct KeptPlan {
  CUtensorMap strips{};
  const std::byte* mapped = nullptr;  // the input that `strips` describes
  std::optional<Candidate> choice;
  Generation generation{};  // that it was chosen for
  bool is_timed = false;
};

namespace {

void launch_dense(const ConvolveArgs& args, const Layout& layout, const Candidate& choice,
                  const int32_t* window_sums, const Context& context, KeptPlan& kept) {
  if (choice.plan) {
    if (kept.mapped != args.input.data) kept.strips = map_strips(args, layout, *choice.plan);
    kept.mapped = args.input.data;
    convolve_hopper(args, layout, *choice.plan, kept.strips, window_sums, context);
  } else if (kTiles.at(choice.tile).splits > 0) {
    convolve_split(args, layout, choice.tile, window_sums, context);
  } else {
    convolve_gathered(args, layout, choice.tile, window_sums, context);
  }
}

KeptPlan choose(const ConvolveArgs& args, const Layout& layout, const int32_t* window_sums,
                const Context& context) {
  const std::vector<Candidate> candidates =
      candidates_for(args, layout, context.device, context.generation);
  std::optional<int> tile = context.tile;
  if (!tile && args.benchmarks) {
    tile = timed_tile(args, layout, context, candidates,
                      [&](const Candidate& candidate, const Context& own) {
                        KeptPlan unmapped;
                        launch_dense(args, layout, candidate, window_sums, own, unmapped);
                      });
  }
  const auto found =
      std::find_if(candidates.begin(), candidates.end(),
                   [&](const Candidate& candidate) { return candidate.tile == tile; });
  return {.choice = found != candidates.end() ? *found : candidates.front(),
          .generation = context.generation,
          .is_timed = tile.has_value()};
}

Kernel launch(const ConvolveArgs& args, const Layout& layout, const Context& context,
              KeptPlan& kept) {
  if (layout.kind == Kind::kStem) {
    convolve_stem(args, layout, context);
    return {layout.kind, context.generation, 0};
  }
  if (layout.kind == Kind::kDepthwise) {
    convolve_depthwise(args, layout, context);
    return {layout.kind, Generation::kPascal, 0};
  }
  const auto memory = layout.centres() ? sum_windows(args, layout, context) : nullptr;
  const auto* window_sums = static_cast<const int32_t*>(memory.get());
  if (!kept.choice || kept.generation != context.generation || kept.is_timed != args.benchmarks) {
    kept = choose(args, layout, window_sums, context);
  }
  const Candidate choice = kept.choice.value();
  launch_dense(args, layout, choice, window_sums, context, kept);
  return {layout.kind, kTiles.at(choice.tile).generation, static_cast<int16_t>(choice.tile)};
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
  if (context.tile || context.cramped) return convolve(args, cuda_context);
  if (!kept) kept = std::make_shared<KeptPlan>();
  record_kernel(choose_and_launch(args, context, *kept));
}

}  // namespace highway_ext::int8::cuda
