// A 64-bit checksum of `count` values of type WORD, as pairs of sums. Each word is mixed with its position
// first, so that moving or swapping words shows. A thread takes EACH words.
__kernel void spoc_checksum(volatile __global uint* sums, __global const WORD* words, ulong count) {
  const ulong first = get_group_id(0) * (get_local_size(0) * EACH) + get_local_id(0);
  ulong total = 0;
  for (int i = 0; i < EACH; ++i) {
    const ulong at = first + i * get_local_size(0);
    if (at >= count) break;
    ulong mixed = (at * 0x9e3779b97f4a7c15ul ^ words[at]) * 0xbf58476d1ce4e5b9ul;
    mixed = (mixed ^ mixed >> 31) * 0x94d049bb133111ebul;
    total += mixed ^ mixed >> 29;
  }
  if (first >= count) return;
  const uint pair = 2 * (get_local_id(0) % PAIRS);
  atomic_add(sums + pair, (uint)total);
  atomic_add(sums + pair + 1, (uint)(total >> 32));
}
