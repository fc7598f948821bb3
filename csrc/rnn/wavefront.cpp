#include "rnn/wavefront.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <cmath>

namespace highway_ext::rnn {
namespace {

// A chunk costs the card this many microseconds besides its steps, and the host this many.
constexpr double kOnCard = 12, kOnHost = 25;
// The host's time matters only outside a CUDA graph, and then only if the card waits for it.
constexpr double kHostWeight = 0.25;

constexpr Wavefront kUnforced{0, 0};
std::atomic<Wavefront> forced{kUnforced};

}  // namespace

Layer Chunk::of(Layer layer) const {
  layer.skipped = first_step;
  layer.steps = steps;
  layer.tokens = static_cast<int>(tokens);
  if (layer.resets != nullptr) layer.set_resets(layer.resets + first_token);
  return layer;
}

void Wavefront::sweep(const Layer& layer, int count, bool from_the_end,
                      c10::function_ref<void(int, const Chunk&)> take) const {
  const int total = chunks(layer.steps);
  for (int diagonal = 0; diagonal < total + count - 1; ++diagonal) {
    for (int lane = std::min(diagonal, count - 1); lane >= 0 && diagonal - lane < total; --lane) {
      const int index = diagonal - lane, done = index * chunk_steps;
      const int steps = std::min(chunk_steps, layer.steps - done);
      const int first = from_the_end ? layer.steps - done - steps : done;
      take(lane, {index, index == total - 1, first, steps, int64_t{first} * layer.batch,
                  int64_t{steps} * layer.batch});
    }
  }
}

Wavefront plan_wavefront(int64_t layers, int room, int steps, double step_microseconds) {
  const int most = std::min(room, kMostLanes);
  if (layers < 2 || most < 2) return {};
  const auto lanes = static_cast<int>(ceil_div(layers, static_cast<int>(ceil_div(layers, most))));
  const double alone = steps * step_microseconds;
  const int chunks = static_cast<int>(
      std::lround(std::sqrt((lanes - 1) * alone / (kOnCard + kHostWeight * kOnHost * lanes))));
  if (chunks < 2) return {};
  const double saved = lanes * alone - (chunks + lanes - 1) * (alone / chunks + kOnCard);
  if (saved < kOnHost * lanes * (chunks - 1)) return {};
  return {lanes, round_up(ceil_div(steps, chunks), kChunkAlignment)};
}

void force_wavefront(std::optional<Wavefront> wavefront) {
  TORCH_CHECK_VALUE(
      !wavefront || (wavefront->lanes >= 1 && wavefront->lanes <= kMostLanes &&
                     wavefront->chunk_steps > 0 && wavefront->chunk_steps % kChunkAlignment == 0),
      "a wavefront has from 1 to ", kMostLanes, " lanes, and chunks of a multiple of ",
      kChunkAlignment, " steps");
  forced = wavefront.value_or(kUnforced);
}

std::optional<Wavefront> forced_wavefront(int64_t layers) {
  const Wavefront wanted = forced;
  if (wanted.lanes == 0) return std::nullopt;
  return Wavefront{static_cast<int>(std::min<int64_t>(wanted.lanes, layers)), wanted.chunk_steps};
}

}  // namespace highway_ext::rnn
