// The widest vector of the processor, for any compiler with GCC's vector types.
// No header is included, so that the whole library compiles in a few seconds.

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f)                                                                               \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
        f(15)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LANES 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, Ints{EACH_LANE(f)})
#endif

typedef __INT64_TYPE__ Size;
typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef unsigned Bits __attribute__((vector_size(4 * LANES), may_alias));
typedef unsigned short Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// The floats at any address. It is no function, since clang takes a reference to be aligned.
typedef Floats Unaligned __attribute__((aligned(4)));
#define vector(start) (*(Unaligned *)(start))

#define SAME(n) n
static const Ints LANE = {EACH_LANE(SAME)};
static const float HIDDEN = -1e30f;

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size parts(Size count, Size each) { return (count + each - 1) / each; }
INLINE Size rounded_up(Size count, Size each) { return parts(count, each) * each; }
INLINE Floats all(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// GCC would load it again for each of its uses, and the loads would hold up the arithmetic.
INLINE Floats in_register(Floats x) {
#if LANES > 4
    asm("" : "+v"(x));
#endif
    return x;
}

INLINE Floats square_root(Floats x) {
#if LANES > 4
    asm("vsqrtps %0, %0" : "+v"(x));
#else
    UNROLLED (int n = 0; n < LANES; n++) x[n] = __builtin_sqrtf(x[n]);
#endif
    return x;
}

// An array of fp32 or of bf16.
struct Array {
    char *start;
    Size is_short;  // Or 2, for int8, which only `from_int8` reads.
    explicit operator bool() const { return start; }
    Array operator+(Size count) const { return {start + (count << (2 - is_short)), is_short}; }
};

INLINE Array floats(const float *start) { return {(char *)start, 0}; }

INLINE Floats widened(Shorts x) {
    Bits wide;
#if LANES > 4  // GCC would do it in halves.
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
#else
    wide = __builtin_convertvector(x, Bits);
#endif
    return (Floats)(wide << 16);
}

INLINE Shorts shortened(Floats x) {
    Shorts narrow;
#if defined(__AVX512BF16__)
    asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    asm("bfcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
#else
    Bits even = (Bits)x + 0x7fff + ((Bits)x >> 16 & 1);
    narrow = __builtin_convertvector((x == x ? even : (Bits)x | 0x400000) >> 16, Shorts);
#endif
    return narrow;
}

INLINE Floats from_int8(const char *start) {
    typedef signed char Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    Ints wide;
#if LANES > 4
    asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const Bytes *)start));
#else
    wide = __builtin_convertvector(*(const Bytes *)start, Ints);
#endif
    return __builtin_convertvector(wide, Floats);
}

INLINE Floats load(Array x) { return x.is_short ? widened(*(Shorts *)x.start) : vector(x.start); }

INLINE void store(Array x, Floats values) {
    if (x.is_short)
        *(Shorts *)x.start = shortened(values);
    else
        vector(x.start) = values;
}

static __attribute__((noinline)) Floats load_part(Array x, Size count) {
    Floats padded = {};
    if (count > 0) __builtin_memcpy(&padded, x.start, count << (2 - x.is_short));
    return load({(char *)&padded, x.is_short});
}

static __attribute__((noinline)) void store_part(Array x, Size count, Floats values) {
    Floats padded;
    store({(char *)&padded, x.is_short}, values);
    if (count > 0) __builtin_memcpy(x.start, &padded, count << (2 - x.is_short));
}

// The vector at `at` of a row of `length`. Lanes past its end are read as 0, and are not written.
INLINE Floats load(Array x, Size at, Size length) {
    if (__builtin_expect(at + LANES <= length, 1)) return load(x + at);
    return load_part(x + at, length - at);
}

INLINE void store(Array x, Size at, Size length, Floats values) {
    if (__builtin_expect(at + LANES <= length, 1))
        store(x + at, values);
    else
        store_part(x + at, length - at, values);
}

#define LOW_HALVES(n) n / 2 + n % 2 * LANES
#define HIGH_HALVES(n) n / 2 + n % 2 * LANES + LANES / 2

// Each lane meets those that are 8, 4, 2 and 1 away. Most of these shuffles take one cycle.
#define AWAY_8(n) (n ^ 8) % LANES
#define AWAY_4(n) (n ^ 4) % LANES
#define AWAY_2(n) n ^ 2
#define AWAY_1(n) n ^ 1

template <class Combine>
INLINE float reduced(Floats x, Combine combine) {
    if (LANES > 8) x = combine(x, SHUFFLE(x, x, AWAY_8));
    if (LANES > 4) x = combine(x, SHUFFLE(x, x, AWAY_4));
    x = combine(x, SHUFFLE(x, x, AWAY_2));
    return combine(x, SHUFFLE(x, x, AWAY_1))[0];
}

INLINE float total(Floats x) {
    return reduced(x, [](Floats a, Floats b) { return a + b; });
}

INLINE float greatest(Floats x) {
    return reduced(x, [](Floats a, Floats b) { return larger(a, b); });
}

#define EVENS(n) 2 * n
#define ODDS(n) 2 * n + 1

// The total of each of `count` vectors, which it spoils. That is far quicker than one at a time.
template <int count>
INLINE void totals(Floats *x, float *found) {
    int left = count;
    UNROLLED (int round = 1; round < LANES; round *= 2) {
        UNROLLED (int n = 0; n < (count + 1) / 2; n++) {
            if (2 * n >= left) continue;
            Floats first = x[2 * n], second = x[left > 1 ? 2 * n + 1 : 0];
            x[n] = SHUFFLE(first, second, EVENS) + SHUFFLE(first, second, ODDS);
        }
        left = (left + 1) / 2;
    }
    __builtin_memcpy(found, x, count * sizeof(float));
}

static __attribute__((noinline)) void transpose(Floats *rows) {
    Floats x[LANES], next[LANES];
    UNROLLED (int n = 0; n < LANES; n++) x[n] = rows[n];
    UNROLLED (int round = 1; round < LANES; round *= 2) {
        UNROLLED (int n = 0; n < LANES / 2; n++) {
            next[2 * n] = SHUFFLE(x[n], x[n + LANES / 2], LOW_HALVES);
            next[2 * n + 1] = SHUFFLE(x[n], x[n + LANES / 2], HIGH_HALVES);
        }
        UNROLLED (int n = 0; n < LANES; n++) x[n] = next[n];
    }
    UNROLLED (int n = 0; n < LANES; n++) rows[n] = x[n];
}

// eˣ to 2e-7, for x up to 88. Below -60 it is 0, as smaller products would be subnormal and slow.
INLINE Floats exponential(Floats x) {
    const float whole = 12582912.0f;  // Adding it leaves the nearest whole number in the low bits.
    Floats shifted = x * 1.44269504f + whole, twos = shifted - whole;
    Floats r = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    Floats series = (r * (1.0f / 720) + 1.0f / 120) * r + 1.0f / 24;
    series = ((series * r + 1.0f / 6) * r + 0.5f) * r + 1;
    return x < -60 ? Floats{} : (series * r + 1) * (Floats)(((Bits)shifted << 23) + 0x3f800000);
}

// What dropout multiplies a value by, as a function of its index. So no mask is kept.
struct Dropout {
    double share;
    const Size *seeds;  // One, which is in a tensor so that a replay can draw it anew.
    inline Floats operator()(Size place) const {
        Size seed = *seeds;
        Bits x = ((Bits)LANE + (unsigned)place) * 0x9e3779b1u +
                 (unsigned)(seed + (place >> 32) * 0x632be5ab);
        x = (x ^ x >> 16 ^ (unsigned)(seed >> 32)) * 0x7feb352du;
        x = (x ^ x >> 15) * 0x846ca68bu;
        return x >= (unsigned)(share * 4294967295.0) ? all(1 / (1 - share)) : Floats{};
    }
};
