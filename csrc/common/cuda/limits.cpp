#include "common/cuda/limits.h"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>

namespace highway_ext {
namespace {

// Every card has this much, and kernels take it without asking.
constexpr int kLeastSharedBytes = 48 << 10;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<Tier> tier_named(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  const auto* found = std::find(kTierNames.begin(), kTierNames.end(), name);
  if (found == kTierNames.end()) return std::nullopt;
  return static_cast<Tier>(found - kTierNames.begin());
}

void pretend_card(Device& device, const std::string& card) {
  char name[8] = "", extra = 0;
  int multiprocessors = 0, shared_bytes = 0;
  // NOLINTNEXTLINE(cert-err34-c): nine digits fit an int.
  const int fields = std::sscanf(card.c_str(), " %7[^, ] ,%9d ,%9d %c", name, &multiprocessors,
                                 &shared_bytes, &extra);
  const std::optional<Tier> tier = tier_named(name);
  if (fields != 3 || !tier || *tier > device.tier || multiprocessors < 1 ||
      multiprocessors > device.multiprocessors || shared_bytes < kLeastSharedBytes ||
      shared_bytes > device.shared_bytes) {
    throw std::invalid_argument("HIGHWAY_EXT_CARD is '" + card +
                                "', but a tier, multiprocessors and shared bytes from basic,1," +
                                std::to_string(kLeastSharedBytes) + " to this card's " +
                                kTierNames.at(static_cast<size_t>(device.tier)) + "," +
                                std::to_string(device.multiprocessors) + "," +
                                std::to_string(device.shared_bytes) + " are expected");
  }
  device.tier = *tier;
  device.multiprocessors = multiprocessors;
  device.shared_bytes = shared_bytes;
}

void cap_tier(Device& device, const std::string& name) {
  const std::optional<Tier> tier = tier_named(name);
  if (!tier) {
    throw std::invalid_argument("HIGHWAY_EXT_TIER is '" + name +
                                "', but basic, ampere or hopper is expected");
  }
  device.tier = std::min(device.tier, *tier);
}

}  // namespace

Device within_limits(Device device) {
  if (const std::string card = variable("HIGHWAY_EXT_CARD"); !card.empty())
    pretend_card(device, card);
  if (const std::string tier = variable("HIGHWAY_EXT_TIER"); !tier.empty()) cap_tier(device, tier);
  for (int blocks = 1; blocks <= kMaxClusterBlocks; ++blocks) {
    const int most = device.tier == Tier::kHopper ? device.multiprocessors / blocks : 0;
    device.resident_clusters[blocks] = std::min(device.resident_clusters[blocks], most);
  }
  return device;
}

}  // namespace highway_ext
