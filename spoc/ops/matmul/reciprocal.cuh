// Dividing would delay a kernel's first load. The host gives 2^42 / divisor, rounded up, which is exact below 2^21.
#pragma once

typedef unsigned long long Reciprocal;
inline unsigned divided(unsigned number, Reciprocal by) { return number * by >> 42; }
