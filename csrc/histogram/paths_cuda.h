// Lets a test reach the GPU code for huge inputs with small ones. It is process-wide.
#pragma once

namespace highway_ext::histogram {

// See cuda::Context.
void force(bool cramped);

}  // namespace highway_ext::histogram
