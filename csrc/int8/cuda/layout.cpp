#include "int8/cuda/layout.h"

#include <algorithm>
#include <numeric>

namespace highway_ext::int8::cuda {
namespace {

constexpr int kAlignment = 128;

bool is_depthwise(const Filter& filter) {
  const auto [size, stride] = Pair{filter.size.x, filter.stride.x};
  return filter.symmetric && filter.inputs == 1 && filter.outputs == filter.groups &&
         filter.groups % 4 == 0 && filter.size.y == size && (size == 3 || size == 5 || size == 7) &&
         filter.stride.y == stride && stride <= 2 && filter.dilation.y == 1 &&
         filter.dilation.x == 1;
}

int planes_of(const Filter& filter) { return filter.symmetric ? 1 : 2; }

int quads_in_row(const Filter& filter) { return ceil_div(filter.size.x, 4); }

int64_t stem_steps(const Filter& filter) {
  return ceil_div(int64_t{filter.size.y} * quads_in_row(filter), 2) * planes_of(filter);
}

// An output's later quads must be other outputs' first ones.
bool is_stem(const Filter& filter) {
  return filter.groups == 1 && filter.inputs <= kStemChannels &&
         (filter.size.x <= 4 || 4 * filter.dilation.x % filter.stride.x == 0) &&
         stem_steps(filter) <= kMaxStemSteps && stem_shared_bytes(filter, 1, 1) <= kStemSharedBytes;
}

// Enough that every bundle starts on a piece of the input, and more while they fit one panel.
int groups_in_bundle(const Filter& filter) {
  int groups = kPiece / std::gcd(filter.inputs, kPiece);
  while (2 * groups * (filter.outputs / filter.groups) <= kPanel) groups *= 2;
  return std::min(groups, filter.groups);
}

// The widest that pads the channels no more than the next would.
int chunk_for(int channels) {
  if (channels <= 32) return 32;
  return round_up(channels, 128) == round_up(channels, 64) ? 128 : 64;
}

}  // namespace

int stem_quad_gap(const Filter& filter) { return 4 * filter.dilation.x / filter.stride.x; }

Pair stem_patch(const Filter& filter, int stack) {
  return {(stack * kStemTile.y - 1) * filter.stride.y + filter.span().y,
          kStemTile.x + (quads_in_row(filter) - 1) * stem_quad_gap(filter)};
}

int64_t stem_shared_bytes(const Filter& filter, int stack, int patches) {
  const Pair patch = stem_patch(filter, stack);
  return (stem_steps(filter) * 2 * kPanel + int64_t{patches} * patch.y * patch.x) * kPiece;
}

Layout layout_of(const Filter& filter) {
  Layout layout{};
  layout.kind = is_depthwise(filter) ? Kind::kDepthwise
                : is_stem(filter)    ? Kind::kStem
                                     : Kind::kDense;
  const int merged = layout.kind == Kind::kDense ? groups_in_bundle(filter) : filter.groups;
  layout.bundles = ceil_div(filter.groups, merged);
  layout.bundle_inputs = merged * filter.inputs;
  layout.bundle_outputs = merged * (filter.outputs / filter.groups);
  layout.rows = round_up(layout.bundle_outputs, kPanel);
  layout.planes = planes_of(filter);
  switch (layout.kind) {
    case Kind::kDense:
      layout.chunk = chunk_for(layout.bundle_inputs);
      layout.passes = ceil_div(layout.bundle_inputs, layout.chunk) * layout.planes;
      layout.steps = int64_t{filter.taps()} * layout.passes;
      break;
    case Kind::kStem:
      layout.chunk = 2 * kPiece;
      layout.steps = stem_steps(filter);
      break;
    case Kind::kDepthwise:
      layout.chunk = 4;
      layout.steps = int64_t{filter.size.y} * quads_in_row(filter);
      break;
  }
  const int64_t rows = layout.all_rows();
  const int64_t shares = layout.kind == Kind::kDense ? rows * filter.taps() : 0;
  layout.terms_at = round_up<int64_t>(sizeof(Header), kAlignment);
  layout.shares_at = layout.terms_at + rows * int{sizeof(Term)};
  layout.weights_at = layout.shares_at + shares * int{sizeof(int32_t)};
  layout.biases_at = layout.step_at(layout.bundles, 0);
  layout.bytes = layout.biases_at + rows * int{sizeof(int32_t)};
  return layout;
}

int64_t prepared_bytes(const Filter& filter) { return layout_of(filter).bytes; }

}  // namespace highway_ext::int8::cuda
