// Picks a dense layer's tile by timing the candidates, once for each shape in a process.
#pragma once

#include <functional>
#include <map>

#include "int8/cuda/candidates.h"
#include "int8/cuda/paths.h"

namespace highway_ext::int8::cuda {

// Queues the layer on the context's stream. Doing so again must change nothing.
using LaunchCandidate = std::function<void(const Candidate&, const Context&)>;

// Returns the quickest candidate's tile. For a new shape it waits for the stream, or returns
// nothing if the stream is being captured.
std::optional<int> timed_tile(const ConvolveArgs& args, const Layout& layout,
                              const Context& context, const std::vector<Candidate>& candidates,
                              const LaunchCandidate& launch);

// Returns each tile's microseconds for every shape that has been timed, and forgets those shapes.
std::vector<std::map<int, float>> take_timings();

}  // namespace highway_ext::int8::cuda
