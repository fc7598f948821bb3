#include "int8/cuda/plan.h"

#include <algorithm>
#include <cstdlib>

namespace highway_ext::int8::cuda {
namespace {

// These are the limits of TMA's im2col mode.
constexpr int kMaxStride = 8;
constexpr int kMaxCorner = 127;

// A larger table of border classes would take too much from the ring buffers.
constexpr int kMaxBorderBytes = 13 << 10;

bool suits_tma(int input, int output, int stride, int span, int padding) {
  const int last_corner = (output - 1) * stride - padding - (input - 1);
  return stride <= kMaxStride &&
         std::max({span, std::abs(padding), std::abs(last_corner)}) <= kMaxCorner;
}

// With a stride of one, the next tap's pixels are the same strip, read from further along. That
// also holds across the end of a row, if spare positions there leave room for the padding.
void lay_out_strips(HopperPlan& plan, const ConvolveArgs& args, const Layout& layout) {
  const Filter& filter = args.filter;
  const int width = args.output.width;
  const int halo = filter.span().x - 1;
  const int right = width + halo - args.input.width - args.padding.x;
  const int pitch = std::max(width, args.input.width + std::max(args.padding.x, right));
  const bool shared = filter.stride.x == 1 && halo <= kTileM / 2 && pitch - width <= width / 3 &&
                      suits_tma(args.input.width, pitch, 1, filter.span().x, args.padding.x);
  plan.pitch = shared ? pitch : width;
  plan.strip_taps = shared ? filter.size.x : 1;
  plan.strips = filter.taps() / plan.strip_taps * layout.passes;
  plan.strip_pixels = shared ? kTileM + halo : kTileM;
  plan.strip_bytes = round_up(plan.strip_pixels * layout.chunk, 8 * layout.chunk);
  plan.m_tiles = ceil_div(args.output.batch * args.output.height * plan.pitch, kTileM);
}

BorderAxis border_axis(int input, int output, int stride, int span, int padding) {
  const int leading = std::min(ceil_div(std::max(padding, 0), stride), output - 1);
  const int inside = ceil_div(std::max(input + padding - span + 1, 0), stride);
  const int trailing = std::clamp(inside, leading + 1, output);
  return {leading, trailing, leading + 1 + output - trailing};
}

void lay_out_tables(HopperPlan& plan, const ConvolveArgs& args, const Layout& layout) {
  const Pair stride = args.filter.stride, span = args.filter.span(), padding = args.padding;
  const TypedImages &input = args.input, &output = args.output;
  plan.pads = padding.y > 0 || padding.x > 0 ||
              (output.height - 1) * stride.y + span.y - padding.y > input.height ||
              (output.width - 1) * stride.x + span.x - padding.x > input.width;
  plan.down = border_axis(input.height, output.height, stride.y, span.y, padding.y);
  plan.across = border_axis(input.width, output.width, stride.x, span.x, padding.x);
  const int table_bytes = plan.columns * int{sizeof(int32_t)};
  const int classes = plan.down.classes * plan.across.classes;
  plan.tabulates_borders = plan.pads && classes <= kMaxBorderBytes / table_bytes;
  const int tables = layout.tables + (plan.tabulates_borders ? classes : 0);
  plan.fixed_bytes = round_up(kBarrierBytes + tables * table_bytes, kSwizzleBytes);
}

void share_out_work(HopperPlan& plan, const Layout& layout, const Device& device) {
  plan.n_tiles = layout.merged_groups * ceil_div(layout.rows, plan.columns);
  plan.part_m_tiles = ceil_div(plan.m_tiles, std::max(device.multiprocessors / plan.n_tiles, 1));
  plan.parts = ceil_div(plan.m_tiles, plan.part_m_tiles);
}

// The weights stay resident if that leaves each consumer two strips. Otherwise the memory is
// divided so that both ring buffers look equally far ahead.
bool share_out_memory(HopperPlan& plan, const Layout& layout, const Device& device) {
  const int warpgroups = std::min(consumers_for(plan.columns), plan.part_m_tiles);
  const int room = device.shared_bytes - plan.fixed_bytes - warpgroups * plan.residual_bytes;
  const int step_bytes = plan.columns * layout.chunk;
  const int round_bytes = warpgroups * plan.strip_bytes;
  plan.resident = layout.steps <= kMaxWeightSlots &&
                  layout.steps * step_bytes + int64_t{2} * round_bytes <= room;
  if (plan.resident) {
    plan.weight_slots = static_cast<int>(layout.steps);
  } else {
    const int strip_steps = plan.strip_taps;
    const int strips =
        std::clamp(room / (round_bytes + strip_steps * step_bytes), 2, kMaxStripSlots);
    plan.weight_slots = std::min((room - strips * round_bytes) / step_bytes, kMaxWeightSlots);
    if (plan.weight_slots < 2) return false;
  }
  const int weight_bytes = plan.weight_slots * step_bytes;
  plan.strip_slots = std::min((room - weight_bytes) / round_bytes, kMaxStripSlots);
  plan.shared_bytes = plan.fixed_bytes + weight_bytes + plan.strip_slots * round_bytes +
                      warpgroups * plan.residual_bytes;
  return true;
}

}  // namespace

bool lies_in_runs(const TypedImages& images, int run) {
  const int bytes = std::min(run * size_of(images.type), kVectorBytes);
  return images.channel_stride == 1 && reinterpret_cast<uintptr_t>(images.data) % bytes == 0 &&
         round_up(images.channels, run) <= images.channels + images.spare &&
         (images.column_stride | images.row_stride | images.batch_stride) % run == 0;
}

bool lies_in_runs(const TypedImages& images, const Layout& layout, int run) {
  return lies_in_runs(images, run) &&
         (layout.merged_groups == 1 || layout.merged_outputs % run == 0);
}

bool has_even_pixels(const TypedImages& images) {
  return images.row_stride == images.width * images.column_stride &&
         images.batch_stride == images.height * images.row_stride &&
         images.column_stride <= kMaxExtent;
}

bool is_packed(const ConvolveArgs& args, const Layout& layout, int run) {
  const auto suits = [&](const TypedImages& images) {
    return is_byte(images.type) && lies_in_runs(images, layout, run) && has_even_pixels(images);
  };
  return !layout.negates && !args.filter.curved && suits(args.output) &&
         (args.residual.data == nullptr || suits(args.residual));
}

std::optional<HopperPlan> plan_hopper(const ConvolveArgs& args, const Layout& layout,
                                      const Device& device, int columns) {
  const Filter& filter = args.filter;
  if (!suits_tma(args.input.height, args.output.height, filter.stride.y, filter.span().y,
                 args.padding.y) ||
      !suits_tma(args.input.width, args.output.width, filter.stride.x, filter.span().x,
                 args.padding.x)) {
    return std::nullopt;
  }
  HopperPlan plan{};
  plan.columns = columns;
  plan.packed =
      is_packed(args, layout, kVectorBytes) && !(layout.centres() && args.residual.data != nullptr);
  plan.residual_bytes = plan.packed && args.residual.data ? kTileM * columns : 0;
  lay_out_strips(plan, args, layout);
  lay_out_tables(plan, args, layout);
  share_out_work(plan, layout, device);
  return share_out_memory(plan, layout, device) ? std::optional(plan) : std::nullopt;
}

}  // namespace highway_ext::int8::cuda
