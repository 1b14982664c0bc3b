// Float32 products on AMX's tiles. Each float is the exact sum of three bfloat16 parts. Of the nine products of parts,
// the six that are above float32's rounding are summed in float32.
// A slab is 32 rows (or columns) by 32 of depth: for each part, two tiles of 16 by 16 words. A word holds depths i and
// i + 16. The right-hand matrix is laid out as slabs[column / 32][k / 32][part][2][i][column % 16], padded with zeros.
#if !defined(__AMX_BF16__) || !defined(__AVX512F__)
#error "this kernel needs a processor with AMX"
#endif
#include <sys/syscall.h>
#include <unistd.h>

constexpr int64_t TILE = 256, PART = 2 * TILE, SLAB = 3 * PART;  // in floats

// Linux lets a process use the tiles only after it asks: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA.
extern "C" int allow_tiles() { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }

struct Tiles {
    Tiles() {
        alignas(64) static constexpr struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
            {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
        asm volatile("ldtilecfg %0" ::"m"(shapes));
    }
    ~Tiles() { _tile_release(); }
};

// Writes one line of each part's tile.
KF_INLINE void split_into(float* line, vec low, vec high) {
    using words = uint32_t __attribute__((vector_size(64)));
    #pragma GCC unroll 3
    for (int part = 0; part < 3; part++) {
        const words l = part < 2 ? ((words)low + 0x8000) & 0xffff0000 : (words)low;
        const words h = (part < 2 ? (words)high + 0x8000 : (words)high) & 0xffff0000;
        store(line + part * PART, (vec)(l >> 16 | h));
        low -= (vec)l, high -= (vec)h;
    }
}

KF_INLINE vec up_to(const float* p, int64_t n) { return n >= lanes ? load(p) : n > 0 ? load(p, n) : vec{}; }

static inline void split_rows(const float* a, int64_t pitch, int64_t rows, int64_t depth, float* slabs) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t k = 0; k < depth; k += 32)
            split_into(slabs + k / 32 * SLAB + i * 16, up_to(a + i * pitch + k, depth - k),
                       up_to(a + i * pitch + k + 16, depth - k - 16));
}

static inline void split_columns(const float* b, int64_t pitch, int64_t depth, int64_t width, float* slabs) {
    const int64_t steps = ceil_div(depth, 32);
    for (int64_t line = 0; line < steps * 16; line++) {
        const int64_t k = line / 16 * 32 + line % 16;
        for (int64_t j = 0; j < round_up(width, 32); j += 16)
            split_into(slabs + (j / 32 * steps + line / 16) * SLAB + j / 16 % 2 * TILE + line % 16 * 16,
                       up_to(b + k * pitch + j, k < depth ? width - j : 0),
                       up_to(b + (k + 16) * pitch + j, k + 16 < depth ? width - j : 0));
    }
}

// Adds one product of parts to the sums in tiles 0 to 3. A side that is not new is in its tiles already.
template <bool new_a, bool new_b>
KF_INLINE void multiply_parts(const float* a, const float* b, const float* upcoming) {
    if (new_a) _tile_loadd(4, a, 64);
    if (new_b) _tile_loadd(6, b, 64);
    _tile_dpbf16ps(0, 4, 6);
    if (new_b) _tile_loadd(7, b + TILE, 64);
    if (new_a) _tile_loadd(5, a + TILE, 64);
    if (new_a) { _tile_dpbf16ps(1, 4, 7); _tile_dpbf16ps(2, 5, 6); }
    else { _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(1, 4, 7); }
    _tile_dpbf16ps(3, 5, 7);
    #pragma GCC unroll 16
    for (int line = 0; line < TILE_FETCH; line++) __builtin_prefetch(upcoming + line * 16, 0, 2);
}

// A block of 32 by 32.
static void multiply_slabs(const float* a, const float* b, int64_t steps, float* out, int64_t pitch, bool add,
                           const float* upcoming) {
    asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory
    float* lower = out + 16 * pitch;
    if (add) {
        _tile_loadd(0, out, 4 * pitch); _tile_loadd(1, out + 16, 4 * pitch);
        _tile_loadd(2, lower, 4 * pitch); _tile_loadd(3, lower + 16, 4 * pitch);
    } else {
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    }
    constexpr int64_t fetched = TILE_FETCH * 16;
    // By the parts of a and b: 0 by 2, 0 by 1, 1 by 1, 1 by 0, 2 by 0, and last the largest, 0 by 0.
    for (int64_t step = 0; step < steps; step++, a += SLAB, b += SLAB, upcoming += 6 * fetched) {
        multiply_parts<true, true>(a, b + 2 * PART, upcoming);
        multiply_parts<false, true>(a, b + PART, upcoming + fetched);
        multiply_parts<true, false>(a + PART, b + PART, upcoming + 2 * fetched);
        multiply_parts<false, true>(a + PART, b, upcoming + 3 * fetched);
        multiply_parts<true, false>(a + 2 * PART, b, upcoming + 4 * fetched);
        multiply_parts<true, false>(a, b, upcoming + 5 * fetched);
    }
    _tile_stored(0, out, 4 * pitch); _tile_stored(1, out + 16, 4 * pitch);
    _tile_stored(2, lower, 4 * pitch); _tile_stored(3, lower + 16, 4 * pitch);
    asm volatile("" ::: "memory");
}

// a[batch][m][k] times b[batch][k][n], or times one matrix that is `packed` already. A unit of work is a band of rows
// by a strip of columns, whose slabs stay in L2. `finish(row, column, part, v)` takes the results.
template <int64_t batch, int64_t m, int64_t n, int64_t k, bool packed>
static void tile_matmul(const float* a, const float* b, auto finish) {
    constexpr int64_t all_steps = ceil_div(k, 32), steps = ceil_div(all_steps, ceil_div(k, TILE_DEPTH));
    constexpr int64_t strips = ceil_div(n, TILE_STRIP), strip = round_up(ceil_div(n, strips), 32), pitch = strip + 16;
    constexpr bool once = steps == all_steps;
    const int64_t wanted = std::max(ceil_div(m, TILE_BAND), ceil_div(2 * omp_get_max_threads(), batch * strips));
    const int64_t band = round_up(ceil_div(m, wanted), 32), bands = ceil_div(m, band);
    share(batch * strips * bands, [=](int64_t unit) KF_LAMBDA {
        const int64_t sample = unit / bands / strips, left = unit / bands % strips * strip, top = unit % bands * band;
        const int64_t width = std::min(strip, n - left), bottom = std::min(top + band, m);
        float *sums = scratch<0>((once ? 32 : band) * pitch), *rows = scratch<2>(steps * SLAB);
        const Tiles tiles;
        for (int64_t done = 0; done < k; done += 32 * steps) {
            const int64_t deep = std::min(32 * steps, k - done), taken = ceil_div(deep, 32);
            const int64_t apart = (packed ? all_steps : taken) * SLAB;
            const float* columns = b + left / 32 * apart + done / 32 * SLAB;
            if constexpr (!packed) {
                float* own = scratch<1>(strip / 32 * steps * SLAB);
                split_columns(b + (sample * k + done) * n + left, n, deep, width, own);
                columns = own;
            }
            for (int64_t i = top; i < bottom; i += 32) {
                float* out = sums + (once ? 0 : i - top) * pitch;
                const int64_t height = std::min<int64_t>(32, m - i);
                split_rows(a + (sample * m + i) * k + done, k, height, deep, rows);
                for (int64_t j = 0; j < width; j += 32) {
                    // The first blocks of rows share the fetching of the weights that come next.
                    const float *slabs = columns + j / 32 * apart, *upcoming = slabs;
                    const int64_t turn = (i - top) / 32 * TILE_FETCH * 96;
                    const int64_t next = done + deep < k ? taken * SLAB : strip / 32 * apart - done / 32 * SLAB;
                    if (packed && turn < SLAB) upcoming += next + turn * taken;
                    multiply_slabs(rows, slabs, taken, out + j, pitch, done > 0, upcoming);
                }
                if (done + deep < k) continue;
                for (int64_t row = 0; row < height; row++)
                    each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
                        finish(sample * m + i + row, left + j, part, load(out + row * pitch + j));
                    });
            }
        }
    });
}
