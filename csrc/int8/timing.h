// Says whether a dense layer on a GPU picks its tile by the clock.
#pragma once

namespace highway_ext::int8 {

// It follows PyTorch's setting for cuDNN, unless the calling thread has suspended timing.
bool wants_timing();

// For work in which no shape comes twice. Returns whether timing was suspended before.
bool suspend_timing(bool suspended);

}  // namespace highway_ext::int8
