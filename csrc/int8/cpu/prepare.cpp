// Writes the block that layout.h describes.

#include <cstring>

#include "common/cpu/runtime.h"
#include "int8/args.h"
#include "int8/cpu/layout.h"
#include "int8/cpu/widest.h"

namespace highway_ext::int8::cpu {
namespace {

constexpr int kStepsForAThread = 1024;

void prepare_panel(const PrepareArgs& args, const Layout& layout, int panel) {
  const Filter& filter = args.filter;
  const Quantization& q = args.quantization;
  auto* head = reinterpret_cast<PanelHead*>(args.prepared + layout.offset_of(panel));
  std::memset(head, 0, layout.panel_bytes());
  const int first = layout.first_output(panel), count = layout.output_count(panel);
  int first_inputs[kPanel];
  for (int lane = 0; lane < count; ++lane) {
    const int output = first + lane;
    head->bias[lane] = args.bias.at(output);
    head->multiplier[lane] = multiplier_of(q, output);
    const int group = output % layout.merged_outputs / layout.group_outputs;
    first_inputs[lane] = layout.depthwise ? 0 : group * filter.inputs;
  }

  if (filter.curved) {
    PanelCurve curve{};
    for (int lane = 0; lane < count; ++lane) {
      curve.gain[lane] = gain_of(q, first + lane);
      curve.slope[lane] = q.negative_slope.at(first + lane);
    }
    std::memcpy(args.prepared + layout.offset_of_curve(panel), &curve, sizeof(curve));
  }

  const int64_t stride = args.weight.channel_stride;
  const int staged_zero = q.input_zero_point.at() - lowest(q.input_type);
  auto* steps = reinterpret_cast<Step*>(head + 1);
  Step* const after = steps + layout.steps;
  if (layout.quads) std::memcpy(after->starts, head->bias, sizeof(Step));
  for (int y = 0; y < filter.size.y; ++y) {
    for (int x = 0; x < filter.size.x; ++x, steps += layout.tap_steps) {
      for (int lane = 0; lane < count; ++lane) {
        const Centering center(q.weight_type, q.weight_zero_point.at(first + lane));
        const std::byte* source = args.weight.data + args.weight.index(first + lane, 0, y, x);
        const unsigned begin = first_inputs[lane], end = begin + filter.inputs;
        if (layout.quads) {
          uint32_t sum = 0;
          for (unsigned input = begin; input < end; ++input, source += stride) {
            const int16_t weight = center(*source);
            steps[input / 4].quads[lane][input % 4] = static_cast<int8_t>(weight);
            sum += weight;
          }
          after->starts[lane] -= sum * staged_zero;
        } else {
          for (unsigned input = begin; input < end; ++input, source += stride) {
            steps[input / 2].pairs[lane][input % 2] = center(*source);
          }
        }
      }
    }
  }
}

}  // namespace

int64_t prepared_bytes(const Filter& filter) {
  return Layout(filter, /*may_use_quads=*/false).bytes();
}

void prepare(const PrepareArgs& args) {
  const Layout layout(args.filter, uses_vnni());
  Constants constants = constants_of(args.quantization);
  for (int channel = 0; channel < args.filter.outputs; ++channel) {
    if (may_wrap(args, channel)) constants.sums_may_wrap = 1;
  }
  std::memset(args.prepared, 0, layout.offset_of(0));
  auto* header = reinterpret_cast<Header*>(args.prepared);
  std::memcpy(&header->constants, &constants, sizeof(constants));
  header->quads = layout.quads;
  std::memset(args.prepared + layout.bytes(), 0, prepared_bytes(args.filter) - layout.bytes());
  const int grain = ceil_div(kStepsForAThread, layout.steps);
  parallel_for(0, layout.panels(), grain, [&](int64_t begin, int64_t end) {
    for (auto panel = static_cast<int>(begin); panel < end; ++panel) {
      prepare_panel(args, layout, panel);
    }
  });
}

}  // namespace highway_ext::int8::cpu
