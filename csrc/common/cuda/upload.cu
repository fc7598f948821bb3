#include <algorithm>

#include "common/cuda/launch.cuh"
#include "common/cuda/upload.h"

namespace highway_ext {
namespace {

struct Payload {
  int32_t words[kWordsPerLaunch];
};

__global__ void __launch_bounds__(kWordsPerLaunch) store_payload(Payload payload, int32_t* device) {
  device[threadIdx.x] = payload.words[threadIdx.x];
}

}  // namespace

void upload_as_arguments(const void* host, void* device, int64_t words, cudaStream_t stream) {
  for (int64_t done = 0; done < words; done += kWordsPerLaunch) {
    const int count = static_cast<int>(std::min<int64_t>(words - done, kWordsPerLaunch));
    Payload payload{};
    memcpy(payload.words, static_cast<const int32_t*>(host) + done, count * sizeof(int32_t));
    Launch(1, count, stream).run(store_payload, payload, static_cast<int32_t*>(device) + done);
  }
}

}  // namespace highway_ext
