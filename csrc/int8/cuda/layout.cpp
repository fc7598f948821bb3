#include "int8/cuda/layout.h"

#include <algorithm>
#include <numeric>

namespace highway_ext::int8::cuda {
namespace {

constexpr int kAlignment = 128;

bool is_depthwise(const Filter& filter) {
  const auto [size, stride] = Pair{filter.size.x, filter.stride.x};
  return filter.inputs == 1 && filter.outputs == filter.groups && filter.groups >= 4 &&
         filter.size.y == size && (size == 3 || size == 5 || size == 7) &&
         filter.stride.y == stride && stride <= 2 && filter.dilation.y == 1 &&
         filter.dilation.x == 1;
}

int limbs_of(const Filter& filter) { return filter.symmetric ? 1 : 2; }

int quads_in_row(const Filter& filter) { return ceil_div(filter.size.x, 4); }

int64_t stem_steps(const Filter& filter) {
  return ceil_div(int64_t{filter.size.y} * quads_in_row(filter), 2) * limbs_of(filter);
}

// The stem kernel needs an output's later quads to coincide with other outputs' first quads.
bool is_stem(const Filter& filter) {
  return filter.groups == 1 && filter.inputs <= kStemChannels &&
         (filter.size.x <= 4 || 4 * filter.dilation.x % filter.stride.x == 0) &&
         stem_steps(filter) <= kMaxStemSteps && stem_shared_bytes(filter, 1, 1) <= kStemSharedBytes;
}

// Merges enough groups that each merged group starts on 16 bytes of the input, and then more for as
// long as they fit one panel.
int groups_to_merge(const Filter& filter) {
  int groups = kVectorBytes / std::gcd(filter.inputs, kVectorBytes);
  while (2 * groups * (filter.outputs / filter.groups) <= kPanel) groups *= 2;
  return std::min(groups, filter.groups);
}

// Returns the widest chunk that pads the channels no more than the next narrower one would.
int chunk_for(int channels) {
  if (channels <= 32) return 32;
  return round_up(channels, 128) == round_up(channels, 64) ? 128 : 64;
}

}  // namespace

int stem_quad_gap(const Filter& filter) { return 4 * filter.dilation.x / filter.stride.x; }

Pair stem_halo_tile(const Filter& filter, int stack) {
  return {(stack * kStemTile.y - 1) * filter.stride.y + filter.span().y,
          kStemTile.x + (quads_in_row(filter) - 1) * stem_quad_gap(filter)};
}

int64_t stem_shared_bytes(const Filter& filter, int stack, int halo_tiles) {
  const Pair halo_tile = stem_halo_tile(filter, stack);
  return (stem_steps(filter) * 2 * kPanel + int64_t{halo_tiles} * halo_tile.y * halo_tile.x) *
         kVectorBytes;
}

Filter folded(const Filter& filter) {
  if (filter.groups > 1 || filter.inputs >= kVectorBytes || filter.size.x <= 4 || is_stem(filter) ||
      filter.stride.x != filter.size.x || filter.dilation.x > 1) {
    return filter;
  }
  Filter result = filter;
  result.inputs *= filter.size.x;
  result.size.x = result.stride.x = 1;
  return result;
}

Layout layout_of(const Filter& filter) {
  Layout layout{};
  layout.kind = is_depthwise(filter) ? Kind::kDepthwise
                : is_stem(filter)    ? Kind::kStem
                                     : Kind::kDense;
  const int merged = layout.kind == Kind::kDense ? groups_to_merge(filter) : filter.groups;
  layout.merged_groups = ceil_div(filter.groups, merged);
  layout.merged_inputs = merged * filter.inputs;
  layout.merged_outputs = merged * (filter.outputs / filter.groups);
  layout.rows = round_up(layout.merged_outputs, kPanel);
  const bool centres = !filter.symmetric && (layout.kind == Kind::kDepthwise ||
                                             (layout.kind == Kind::kDense && filter.groups == 1));
  layout.limbs = centres ? 1 : limbs_of(filter);
  layout.negates = layout.limbs == 2 && filter.may_reach_255;
  layout.tables = centres ? kTables : filter.curved ? kWeightZeroPoints : kGains;
  switch (layout.kind) {
    case Kind::kDense:
      layout.chunk = chunk_for(layout.merged_inputs);
      layout.passes = ceil_div(layout.merged_inputs, layout.chunk) * layout.limbs;
      layout.steps = int64_t{filter.taps()} * layout.passes;
      break;
    case Kind::kStem:
      layout.chunk = 2 * kVectorBytes;
      layout.steps = stem_steps(filter);
      break;
    case Kind::kDepthwise:
      layout.chunk = 4;
      layout.steps = int64_t{filter.size.y} * quads_in_row(filter);
      break;
  }
  const int64_t rows = layout.all_rows();
  const int64_t corrections = layout.kind == Kind::kDense ? rows * filter.taps() : 0;
  layout.tables_at = round_up<int64_t>(sizeof(Header), kAlignment);
  layout.corrections_at = layout.tables_at + layout.tables * rows * int{sizeof(int32_t)};
  layout.weights_at = layout.corrections_at + corrections * int{sizeof(int32_t)};
  layout.biases_at = layout.step_at(layout.merged_groups, 0);
  layout.bytes = layout.biases_at + rows * int{sizeof(int32_t)};
  return layout;
}

int64_t prepared_bytes(const Filter& filter) { return layout_of(folded(filter)).bytes; }

}  // namespace highway_ext::int8::cuda
