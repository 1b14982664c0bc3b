template <bool product, bool reverse, int distance = 1>
KF_INLINE vec scan_lanes(vec v) {
    if constexpr (distance == lanes) return v;
    else {
        const vec moved = detail::pick(v, splat(product), [](int i) {
            return reverse ? i + distance : (i + 2 * lanes - distance) % (2 * lanes);
        });
        return scan_lanes<product, reverse, 2 * distance>(product ? v * moved : v + moved);
    }
}

// Running sums or products of a row, which `value(run, j, part)` gives and `finish(run, j, part, v)` takes.
// The carry is a double, as in PyTorch.
template <bool product, bool reverse, int64_t runs, int64_t length>
KF_INLINE void scan_row(auto value, auto finish) {
    double carry = product;
    for (int64_t run = 0; run < runs; run++) {
        const int64_t r = reverse ? runs - 1 - run : run;
        each_vector(length, [&](int64_t ahead, auto part) KF_LAMBDA {
            const int64_t j = reverse ? length - part.n - ahead : ahead;
            const vec x = part.only(value(r, j, part), product), v = scan_lanes<product, reverse>(x);
            if constexpr (product) {  // near the ends of a float's range, the order of the products matters
                const vec size = kf::abs(v), outside = size < 1e18f ? (size > 1e-18f ? vec{} : splat(1)) : splat(1);
                if (reduce_sum(outside) || !(std::abs(carry) < 1e18)) {
                    vec slowly;
                    for (int i = 0; i < lanes; i++)
                        slowly[reverse ? lanes - 1 - i : i] = carry *= x[reverse ? lanes - 1 - i : i];
                    return finish(r, j, part, slowly);
                }
            }
            finish(r, j, part, product ? v * float(carry) : v + float(carry));
            const double all = v[reverse ? 0 : lanes - 1];
            carry = product ? carry * all : carry + all;
        });
    }
}

// The same down `count` rows of a tile.
template <bool product, bool reverse, int64_t count>
KF_INLINE void scan_columns(int64_t width, double* carry, auto value, auto finish) {
    std::fill_n(carry, round_up(width, lanes), product);
    for (int64_t row = 0; row < count; row++) {
        const int64_t r = reverse ? count - 1 - row : row;
        each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
            typedef double wide __attribute__((vector_size(8 * lanes), aligned(8)));
            wide &all = *reinterpret_cast<wide*>(carry + j), next = __builtin_convertvector(value(r, j, part), wide);
            all = product ? all * next : all + next;
            finish(r, j, part, __builtin_convertvector(all, vec));
        });
    }
}
