// Kernels that work on strided boxes. `_work.py` writes their argument, and blockIdx.y picks a box.
//
// COPY is defined for the first. The second needs OP, and the elements TARGET, FIRST and OTHER.

typedef long long Word;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;

#ifdef COPY
#define SIDES 2
#else
#define SIDES 3
#endif

// The places of the first words. From BOXES on, each gives the place of a box.
enum { COUNT, STRIDE, DIVISOR, CONSTANT, BOXES = CONSTANT + 2 };
// A box. Each side is the place of a base address, an offset, and the address of its rows or 0.
// Each axis, innermost first, is a length and a stride for each side.
enum { RUNS, RUN_BYTES, ALIGNMENT, AXIS_COUNT, FIRST_SIDE, FIRST_AXIS = FIRST_SIDE + 3 * SIDES };

struct Words { Word at[WORDS]; };

#define START_OF(side) \
    (words.at[words.at[box + FIRST_SIDE + 3 * (side)]] + words.at[box + FIRST_SIDE + 3 * (side) + 1])
#define EACH(index, count) \
    for (uint64 index = (uint64)blockIdx.x * blockDim.x + threadIdx.x; index < (count); \
         index += (uint64)gridDim.x * blockDim.x)

// Moves each address on to run number `run`. Rows are indices along the outermost axis.
__device__ __forceinline__ void locate(const Words& words, int box, uint64 run, Word* addresses) {
    int axis = box + FIRST_AXIS;
#pragma unroll 1
    for (int left = words.at[box + AXIS_COUNT]; left > 1; left--, axis += 1 + SIDES) {
        uint64 outer = run / (uint64)words.at[axis];
        Word index = run - outer * words.at[axis];
        for (int side = 0; side < SIDES; side++) addresses[side] += index * words.at[axis + 1 + side];
        run = outer;
    }
    for (int side = 0; side < SIDES; side++) {
        const Word* rows = (const Word*)words.at[box + FIRST_SIDE + 3 * side + 2];
        addresses[side] += (rows ? rows[run] : (Word)run) * words.at[axis + 1 + side];
    }
}

#ifdef COPY

extern "C" __global__ void work(const Words words) {
    int box = words.at[BOXES + blockIdx.y];
    Word target = START_OF(0), source = START_OF(1);
    // A thread moves the widest piece, up to 16 bytes, that divides all addresses and lengths.
    Word mask = words.at[box + ALIGNMENT] | target | source | 16;
    int width = mask & -mask;
    uint64 pieces = (uint64)words.at[box + RUN_BYTES] / width, runs = words.at[box + RUNS];
    EACH(index, runs * pieces) {
        uint64 run = index / pieces;
        Word within = (index - run * pieces) * width, at[] = {target + within, source + within};
        locate(words, box, run, at);
        if (width == 16) *(uint4*)at[0] = *(const uint4*)at[1];
        else if (width == 8) *(uint64*)at[0] = *(const uint64*)at[1];
        else if (width == 4) *(uint32*)at[0] = *(const uint32*)at[1];
        else if (width == 2) *(uint16*)at[0] = *(const uint16*)at[1];
        else *(uint8*)at[0] = *(const uint8*)at[1];
    }
}

#else

template <class T> struct Complex { T real, imag; };

// The arithmetic of `mpicoll._native.kernels.elements`.

template <class T> __device__ T sum(T a, T b) { return a + b; }
template <class T> __device__ Complex<T> sum(Complex<T> a, Complex<T> b) {
    return {a.real + b.real, a.imag + b.imag};
}
template <class T> __device__ T product(T a, T b) { return 1u * a * b; }  // an int may not wrap
template <class T> __device__ Complex<T> product(Complex<T> a, Complex<T> b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
template <class T> __device__ bool is_negative(T) { return false; }  // it only tells the zeros apart
__device__ bool is_negative(float a) { return __float_as_int(a) < 0; }
__device__ bool is_negative(double a) { return __double_as_longlong(a) < 0; }
template <class T> __device__ T least(T a, T b) {
    return a != a || a < b || (a == b && is_negative(a)) ? a : b;
}
template <class T> __device__ T greatest(T a, T b) {
    return a != a || a > b || (a == b && is_negative(b)) ? a : b;
}
template <class T> __device__ T band(T a, T b) { return a & b; }
template <class T> __device__ T bor(T a, T b) { return a | b; }
template <class T> __device__ T bxor(T a, T b) { return a ^ b; }

template <class T> __device__ T divided(T a, Word) { return a; }
__device__ float divided(float a, Word by) { return a / (float)by; }
__device__ double divided(double a, Word by) { return a / (double)by; }
template <class T> __device__ Complex<T> divided(Complex<T> a, Word by) {
    return {divided(a.real, by), divided(a.imag, by)};
}

// All NaNs get the same bits, so that ranks end with equal results.
template <class T> __device__ T unified(T a) { return a; }
__device__ float unified(float a) { return a == a ? a : __int_as_float(0x7FC00000); }
__device__ double unified(double a) { return a == a ? a : __longlong_as_double(0x7FF8LL << 48); }
template <class T> __device__ Complex<T> unified(Complex<T> a) {
    return {unified(a.real), unified(a.imag)};
}

// Elements, as they are stored and as they are combined.

template <class T> struct Plain {
    T value;
    __device__ T widened() const { return value; }
    __device__ static Plain of(T total) { return {unified(total)}; }
};

template <class T> struct Truth {
    T value;
    __device__ T widened() const { return value != 0; }
    __device__ static Truth of(T total) { return {total}; }
};

struct Float16 {
    uint16 bits;
    __device__ float widened() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    __device__ static Float16 of(float total) {
        uint16 rounded;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(total));
        return {total == total ? rounded : (uint16)0x7E00};
    }
};

struct Bfloat16 {
    uint16 bits;
    __device__ float widened() const { return __uint_as_float((uint32)bits << 16); }
    __device__ static Bfloat16 of(float total) {
        uint32 wide = __float_as_uint(total);
        return {(uint16)(total == total ? (wide + 0x7FFF + (wide >> 16 & 1)) >> 16 : 0x7FC0)};
    }
};

// Combines the first source with COUNT others, STRIDE apart and in order. Then it divides, and
// rounds once. At address 0, the other source is CONSTANT.
extern "C" __global__ void work(const Words words) {
    int box = words.at[BOXES + blockIdx.y];
    Word target = START_OF(0), first = START_OF(1), others = START_OF(2);
    union { Word bits[2]; OTHER element; } constant = {{words.at[CONSTANT], words.at[CONSTANT + 1]}};
    EACH(index, (uint64)words.at[box + RUNS]) {
        Word at[] = {target, first, others};
        locate(words, box, index, at);
        auto total = ((const FIRST*)at[1])->widened();
#pragma unroll 1
        for (Word left = words.at[COUNT]; left > 0; left--, at[2] += words.at[STRIDE]) {
            OTHER other = constant.element;
            if (others) other = *(const OTHER*)at[2];
            total = OP(total, other.widened());
        }
        if (words.at[DIVISOR] > 1) total = divided(total, words.at[DIVISOR]);
        *(TARGET*)at[0] = TARGET::of(total);
    }
}

#endif
