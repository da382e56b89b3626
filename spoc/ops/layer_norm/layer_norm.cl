// Layer norm over rows, as blocks/rows.h lays out: the centre is the mean, and the spread is the sum of squares around
// it. Each row is taken relative to its first element, so that a mean far from zero costs no digits.
#include "../blocks/groups.h"

#define NO_POOL 0
#define pivot_of(row) load(row)
#define pool(a, b) plus(a, b)
#define centre_of(pooled, count) ((pooled) / (count))
#define pool_of(centre, count) ((centre) * (count))
#define kept(x, centre) ((x) - (centre))
#define term(x) ((x) * (x))
#define moved(spread, count, by) ((spread) + (count) * (by) * (by))
#define scale_of(spread) (1 / sqrt((spread) / (real)WIDTH + eps))

#include "../blocks/rows.h"
