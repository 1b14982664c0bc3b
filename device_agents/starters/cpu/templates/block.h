// sums[i][j] += a(k, i) * the j-th vector at b(k), for each k. The sums stay in registers.
template <int rows, int vectors>
KF_INLINE void accumulate(vec (&sums)[rows][vectors], int64_t depth, auto a, auto b) {
    #pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++) {
        const float* row = b(k);
        vec v[vectors];
        #pragma GCC unroll 16
        for (int j = 0; j < vectors; j++) v[j] = load(row + j * lanes);
        #pragma GCC unroll 16
        for (int i = 0; i < rows; i++) {
            const vec x = splat(a(k, i));
            #pragma GCC unroll 16
            for (int j = 0; j < vectors; j++) sums[i][j] = kf::fma(x, v[j], sums[i][j]);
        }
    }
}

template <int rows, int vectors>
KF_INLINE void put(vec (&sums)[rows][vectors], float* out, int64_t pitch, bool add = false) {
    #pragma GCC unroll 16
    for (int i = 0; i < rows; i++) {
        #pragma GCC unroll 16
        for (int j = 0; j < vectors; j++) {
            float* at = out + i * pitch + j * lanes;
            store(at, add ? sums[i][j] + load(at) : sums[i][j]);
        }
    }
}
