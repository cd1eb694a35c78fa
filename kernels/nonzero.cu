// NonZero as an ordered stream compaction: count per tile, scan the counts, write per tile.

constexpr int ITEMS = 8;  // consecutive elements per thread

__device__ inline bool is_set(const void* data, int element, i64 index) {
    switch (element) {
        case BYTE: return ((const unsigned char*)data)[index] != 0;
        case FLOAT32: return ((const float*)data)[index] != 0.0f;  // NaN is set; -0 is not
        case INT32: return ((const int*)data)[index] != 0;
        default: return ((const i64*)data)[index] != 0;
    }
}

// One bit for each of this thread's elements, and their number.
__device__ inline unsigned own_bits(const void* data, int element, i64 size, int* count) {
    const i64 first = thread_number() * ITEMS;
    unsigned bits = 0;
    *count = 0;
    for (int item = 0; item < ITEMS && first + item < size; ++item) {
        if (is_set(data, element, first + item)) {
            bits |= 1u << item;
            ++*count;
        }
    }
    return bits;
}

extern "C" __global__ void nonzero_count(const void* data, int element, i64 size, i64* counts) {
    int count;
    own_bits(data, element, size, &count);
    i64 total;
    exclusive_scan(count, &total);
    if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// `indices` has the shape [rank, found].
extern "C" __global__ void nonzero_write(
    const void* data, int element, i64 size, const i64* offsets, i64 found, i64* indices, int rank,
    i64 d0, i64 d1, i64 d2, i64 d3, i64 d4, i64 d5, i64 d6, i64 d7) {
    const i64 dims[8] = {d0, d1, d2, d3, d4, d5, d6, d7};
    int count;
    const unsigned bits = own_bits(data, element, size, &count);
    i64 total;
    i64 column = offsets[blockIdx.x] + exclusive_scan(count, &total);
    for (int item = 0; item < ITEMS; ++item) {
        if (!(bits >> item & 1)) continue;
        i64 rest = thread_number() * ITEMS + item;
        for (int axis = rank - 1; axis >= 0; --axis) {
            indices[axis * found + column] = rest % dims[axis];
            rest /= dims[axis];
        }
        ++column;
    }
}
