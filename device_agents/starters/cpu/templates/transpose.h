template <int64_t batch, int64_t rows, int64_t columns>
static void transposed(const float* x, float* out) {
    constexpr int64_t tile = 64;
    #pragma omp parallel for collapse(3)
    for (int64_t n = 0; n < batch; n++)
        for (int64_t c = 0; c < columns; c += tile)
            for (int64_t r = 0; r < rows; r += tile)
                transpose(x + (n * rows + r) * columns + c, columns, std::min(tile, rows - r),
                          std::min(tile, columns - c), out + (n * columns + c) * rows + r, rows);
}
