// The right-hand matrix is laid out as panels[column / PANEL][k][PANEL], padded with zeros.
constexpr int64_t PANEL = GEMM_VECTORS * lanes;
extern "C" int panel_width() { return PANEL; }

static inline void pack_panels(const float* b, int64_t pitch, int64_t depth, int64_t width, float* panels) {
    for (int64_t k = 0; k < depth; k++)
        each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
            store(panels + (j / PANEL * depth + k) * PANEL + j % PANEL, part.load(b + k * pitch + j));
        });
}

template <int rows, int vectors, int64_t a_pitch>
static void panel_block(const float* a, const float* panel, int64_t depth, float* out, int64_t pitch, bool add,
                        const float* upcoming) {
    vec sums[rows][vectors] = {};
    accumulate(sums, depth, [&](int64_t k, int i) KF_LAMBDA { return a[i * a_pitch + k]; }, [&](int64_t k) KF_LAMBDA {
        __builtin_prefetch(upcoming + 16 * k, 0, 2);
        return panel + k * PANEL;
    });
    put(sums, out, pitch, add);
}

// One block of an m by n product, whose last rows and columns make smaller blocks.
template <int64_t m, int64_t n, int64_t a_pitch>
KF_INLINE void multiply_panel(int64_t row, int64_t column, auto... arguments) {
    constexpr int last_rows = (m - 1) % GEMM_ROWS + 1, last_vectors = (n - 1) % PANEL / lanes + 1;
    const bool wide = column + PANEL < n;
    if (row + GEMM_ROWS < m) {
        if (wide) panel_block<GEMM_ROWS, GEMM_VECTORS, a_pitch>(arguments...);
        else panel_block<GEMM_ROWS, last_vectors, a_pitch>(arguments...);
    } else {
        if (wide) panel_block<last_rows, GEMM_VECTORS, a_pitch>(arguments...);
        else panel_block<last_rows, last_vectors, a_pitch>(arguments...);
    }
}
