// The convolution on the CPU. A thread takes a task, stages the input that its tile reads, and then
// for each panel sums over the tile and writes the outputs. No two tasks write the same output.
#include "int8/cpu/unfused.h"

#include <memory>
#include <vector>

#include "common/cpu/choice.h"
#include "common/cpu/runtime.h"
#include "int8/args.h"
#include "int8/cpu/epilogue.h"
#include "int8/cpu/staging.h"
#include "int8/cpu/sums.h"
#include "int8/cpu/widest.h"

namespace highway_ext::int8::cpu {
namespace {

// Fewer steps than this, summed over pixels and panels, are not worth waking a thread for.
constexpr int64_t kStepsForAThread = 1 << 14;

// This is not a lambda, so that dense and depthwise layers share one instance of it.
struct Finish {
  HIGHWAY_INLINE void operator()(Epilogue& epilogue, const PanelHead& panel,
                                 const PanelCurve* curve, Range channels) const {
    epilogue.finish(panel, curve, channels);
  }
};

// One thread's working memory, and what it does with it.
template <typename Target, typename Staged>
class Worker {
 public:
  Worker(const ConvolveArgs& args, const Layout& layout, const Tiling& tiling)
      : prepared_(args.prepared),
        curved_(args.filter.curved),
        layout_(layout),
        tiling_(tiling),
        stage_(args, layout, tiling, constants().input_zero_point),
        epilogue_(args, constants()) {
    step_offsets_.reserve(layout.steps);
    for (int y = 0; y < args.filter.size.y; ++y) {
      for (int x = 0; x < args.filter.size.x; ++x) {
        const int64_t tap = tiling.vertical.slot(0, y) * tiling.row_pitch +
                            tiling.horizontal.slot(0, x) * tiling.pixel_pitch;
        for (int64_t pair = 0; pair < layout.tap_steps; ++pair) {
          step_offsets_.push_back(tap + 2 * pair);
        }
      }
    }
  }

  void run(const Task& task) {
    find_origins(task);
    epilogue_.begin(task);
    Target::run([&]() __attribute__((always_inline)) { stage_.fill(task); });
    for (int panel = task.panels.first; panel < task.panels.end(); ++panel) {
      const int64_t merged_group = layout_.merged_group_of(panel) - task.merged_groups.first;
      const Operands<Staged> operands{
          reinterpret_cast<const PanelHead*>(prepared_ + layout_.offset_of(panel)),
          stage_.values() + merged_group * layout_.merged_inputs, step_offsets_.data(),
          layout_.steps};
      Target::run([&]() __attribute__((always_inline)) {
        sum_tile<Target>(operands, origins_, task.pixels(), epilogue_.sums());
      });
      const Range channels{layout_.first_output(panel), layout_.output_count(panel)};
      const auto* curve = reinterpret_cast<const PanelCurve*>(
          curved_ ? prepared_ + layout_.offset_of_curve(panel) : nullptr);
      Target::run(Finish{}, epilogue_, *operands.panel, curve, channels);
    }
  }

 private:
  const Constants& constants() const { return *reinterpret_cast<const Constants*>(prepared_); }

  void find_origins(const Task& task) {
    int64_t* origin = origins_;
    for (int image = 0; image < task.images.count; ++image) {
      for (int y = 0; y < task.rows.count; ++y) {
        const int64_t row =
            image * tiling_.image_pitch + tiling_.vertical.slot(y, 0) * tiling_.row_pitch;
        for (int x = 0; x < task.columns.count; ++x) {
          *origin++ = row + tiling_.horizontal.slot(x, 0) * tiling_.pixel_pitch;
        }
      }
    }
  }

  const std::byte* prepared_;
  bool curved_;
  const Layout& layout_;
  const Tiling& tiling_;
  Stage<Staged> stage_;
  Epilogue epilogue_;
  std::vector<int64_t> step_offsets_;
  int64_t origins_[kMaxTilePixels];
};

template <typename Target, typename Staged>
void run_tasks(const ConvolveArgs& args, const Layout& layout) {
  const TypedImages& output = args.output;
  const double steps =
      1.0 * output.batch * output.height * output.width * layout.panels() * layout.steps;
  const int threads = threads_worth(steps / kStepsForAThread);
  const Tiling tiling(args, layout, threads);
  const int64_t tasks = tiling.tasks();
  parallel_for(0, tasks, tasks / threads, [&](int64_t begin, int64_t end) {
    const auto worker = std::make_unique<Worker<Target, Staged>>(args, layout, tiling);
    for (int64_t index = begin; index < end; ++index) worker->run(tiling.task(index));
  });
}

template <typename Target>
void convolve_with(const ConvolveArgs& args) {
  const Layout layout(args.filter);
  layout.depthwise ? run_tasks<Target, int32_t>(args, layout)
                   : run_tasks<Target, int16_t>(args, layout);
}

}  // namespace

void convolve(const ConvolveArgs& args) {
  with_instruction_set(instruction_set(), [&](auto set) {
    std::is_same_v<decltype(set), Baseline> ? convolve_with<Baseline>(args)
                                            : convolve_with<Widest>(args);
  });
}

}  // namespace highway_ext::int8::cpu
