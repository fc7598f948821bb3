// Forbids the compiler to fuse a product with a sum, as arithmetic.h requires, in every function
// that follows and whatever its target. Include it before anything else.
#pragma once

#ifdef __clang__
#pragma clang fp contract(off)
#else
// Nothing here traps, and saying so lets it turn a comparison into a vector selection.
#pragma GCC optimize("fp-contract=off", "no-trapping-math")
#endif
