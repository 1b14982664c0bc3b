// Calls `body(begin, end)` until all the units are done. Each thread starts on the range that PyTorch's own loops give
// it, whose data is likely in its cache, and takes that in CHUNKS pieces. Then it helps any slower thread.
KF_INLINE void share_ranges(int64_t units, auto body) {
    struct alignas(64) { int64_t next; } cursors[256];
    const int threads = omp_in_parallel() || units < 2 ? 1 : std::min(omp_get_max_threads(), 256);
    const int64_t chunk = threads > 1 ? ceil_div(units, CHUNKS * threads) : units;
    for (int t = 0; t < threads; t++) cursors[t].next = units * t / threads;
    #pragma omp parallel num_threads(threads) firstprivate(body)
    for (int t = 0, me = omp_get_thread_num(); t < threads; t++) {
        const int owner = (me + t) % threads;
        for (int64_t begin, end = units * (owner + 1) / threads;
             (begin = __atomic_fetch_add(&cursors[owner].next, chunk, __ATOMIC_RELAXED)) < end;)
            body(begin, std::min(begin + chunk, end));
    }
}

KF_INLINE void share(int64_t units, auto body) {
    share_ranges(units, [=](int64_t begin, int64_t end) KF_LAMBDA { for (; begin < end; begin++) body(begin); });
}
