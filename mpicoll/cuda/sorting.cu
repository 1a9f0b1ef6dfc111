// Tells the rows of `exchange` that leave a rank from those that stay. DEST is the type of `dest`.
//
// Each thread has CHUNK consecutive rows. Without `leavers` it counts those that leave into `counts`.
// With it, `counts` holds how many leave before each chunk, and it lists both kinds in their order.

typedef long long Word;

extern "C" __global__ void work(const char* dest, Word stride, Word rows, Word rank, Word* counts,
                                Word* leavers, Word* ranks, Word* stayers) {
    Word chunk = (Word)blockIdx.x * blockDim.x + threadIdx.x, row = chunk * CHUNK;
    if (row >= rows) return;
    Word left = leavers ? counts[chunk] : 0, end = min(row + CHUNK, rows);
    for (; row < end; row++) {
        Word to = *(const DEST*)(dest + row * stride);
        if (leavers && to == rank) stayers[row - left] = row;
        if (leavers && to != rank) leavers[left] = row, ranks[left] = to;
        left += to != rank;
    }
    if (!leavers) counts[chunk] = left;
}
