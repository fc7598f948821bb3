// The convolution on the CPU. A thread takes a task, stages the input that its tile reads, and then
// for a few panels at a time sums over the tile and writes the outputs. No two tasks write the same
// output.
#include "int8/cpu/unfused.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <vector>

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
  HIGHWAY_INLINE void operator()(Epilogue& epilogue, int32_t* sums, const PanelHead& panel,
                                 const PanelCurve* curve, Range channels) const {
    epilogue.finish(sums, panel, curve, channels);
  }
};

// One thread's working memory, and what it does with it.
template <typename Target, typename Staged>
class Worker {
 public:
  Worker(const ConvolveArgs& args, const Layout& layout, const Tiling& tiling)
      : prepared_(args.prepared),
        layout_(layout),
        tiling_(tiling),
        stage_(args, layout, tiling, constants().input_zero_point),
        epilogue_(args, constants()) {
    step_offsets_.reserve(layout.steps);
    for (int y = 0; y < args.filter.size.y; ++y) {
      for (int x = 0; x < args.filter.size.x; ++x) {
        const int64_t tap = tiling.vertical.slot(0, y) * tiling.row_pitch +
                            tiling.horizontal.slot(0, x) * tiling.pixel_pitch;
        for (int64_t step = 0; step < layout.tap_steps; ++step) {
          step_offsets_.push_back(tap + step * layout.step_inputs);
        }
      }
    }
  }

  void run(const Task& task) {
    find_origins(task);
    epilogue_.begin(task);
    Target::run([&]() __attribute__((always_inline)) { stage_.fill(task); });
    for (int panel = task.panels.first; panel < task.panels.end();) {
      const int merged_end = (layout_.merged_group_of(panel) + 1) * layout_.merged_panels;
      const int left = std::min(merged_end, task.panels.end()) - panel;
      panel += run_panels<kPanelsTogether<Target, Staged>>(task, panel, left);
    }
  }

 private:
  const Constants& constants() const {
    return reinterpret_cast<const Header*>(prepared_)->constants;
  }

  // Does as many of the `left` panels from `first` as fit one pass, and returns their number.
  template <int kPanels>
  int run_panels(const Task& task, int first, int left) {
    if constexpr (kPanels > 1) {
      if (left < kPanels) return run_panels<kPanels / 2>(task, first, left);
    }
    const int64_t merged_group = layout_.merged_group_of(first) - task.merged_groups.first;
    const Operands<Staged> operands{prepared_ + layout_.offset_of(first), layout_.panel_bytes(),
                                    stage_.values() + merged_group * layout_.merged_inputs,
                                    step_offsets_.data(), layout_.steps};
    Target::run([&]() __attribute__((always_inline)) {
      sum_tile<Target, kPanels>(operands, origins_, task.pixels(), sums_);
    });
    for (int index = 0; index < kPanels; ++index) {
      const int panel = first + index;
      const Range channels{layout_.first_output(panel), layout_.output_count(panel)};
      const auto* curve = reinterpret_cast<const PanelCurve*>(
          layout_.curved ? prepared_ + layout_.offset_of_curve(panel) : nullptr);
      int32_t* const sums = sums_ + int64_t{index} * kTileSums;
      Target::run(Finish{}, epilogue_, sums, *operands.head(index), curve, channels);
    }
    return kPanels;
  }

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
  const Layout& layout_;
  const Tiling& tiling_;
  Stage<Staged> stage_;
  Epilogue epilogue_;
  std::vector<int64_t> step_offsets_;
  int64_t origins_[kMaxTilePixels];
  alignas(64) int32_t sums_[kMaxPanels * kTileSums];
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

}  // namespace

void convolve(const ConvolveArgs& args) {
  const Layout layout(args.filter, reinterpret_cast<const Header*>(args.prepared)->quads);
  if (layout.quads) {
#ifdef __x86_64__
    if (Vnni::available()) return run_tasks<Vnni, uint8_t>(args, layout);
#endif
    throw std::invalid_argument(
        "prepared was made for a processor with AVX-512 VNNI, but one that was made on this "
        "processor is expected");
  }
  with_widest([&](auto set) {
    layout.depthwise ? run_tasks<decltype(set), int32_t>(args, layout)
                     : run_tasks<decltype(set), int16_t>(args, layout);
  });
}

}  // namespace highway_ext::int8::cpu
