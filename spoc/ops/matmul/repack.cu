// Copies operands into rows that start on 16 bytes, as the tensor-core kernels need, filling up with zeros.
// One launch does both A and B. With TURN_A or TURN_B, that operand's matrices are transposed as well.
#include "../blocks/element.cuh"

constexpr int THREADS = 256;

// `rows` and `columns` are those of one copied matrix.
template <bool TURN>
void copy_chunk(stored* to, const stored* from, spoc_index chunk, spoc_index rows, spoc_index columns) {
  const spoc_index per_row = (columns - 1) / CHUNK + 1;
  // Neighbouring threads read neighbouring elements, either way.
  const spoc_index matrix = TURN ? chunk / (rows * per_row) : 0, place = chunk - matrix * rows * per_row;
  const spoc_index row = TURN ? place % rows : place / per_row, first = (TURN ? place / rows : place % per_row) * CHUNK;
  from += matrix * rows * columns;
  union { uint4 words; stored at[CHUNK]; } pack = {};
  UNROLLED for (int i = 0; i < CHUNK; ++i)
    if (first + i < columns) pack.at[i] = from[TURN ? (first + i) * rows + row : row * columns + first + i];
  ((uint4*)to)[(matrix * rows + row) * per_row + first / CHUNK] = pack.words;
}

__global__ void __launch_bounds__(THREADS)
repack(stored* spoc_restrict a_to, const stored* spoc_restrict a, spoc_index a_chunks, spoc_index a_rows, spoc_index a_columns,
       stored* spoc_restrict b_to, const stored* spoc_restrict b, spoc_index b_chunks, spoc_index b_rows, spoc_index b_columns) {
  const spoc_index chunk = spoc_index(blockIdx.x) * THREADS + threadIdx.x;
  if (chunk < a_chunks) copy_chunk<TURN_A>(a_to, a, chunk, a_rows, a_columns);
  else if (chunk - a_chunks < b_chunks) copy_chunk<TURN_B>(b_to, b, chunk - a_chunks, b_rows, b_columns);
}
