// NonMaxSuppression. A group is one class of one batch item.
//
// 1. Rank each group's boxes by score; among equal scores the lower index comes first.
// 2. Mark, for each box, the lower-ranked boxes that it overlaps too much: one bit each.
// 3. Sweep each group in order of rank, 64 boxes at a time, keeping those that no kept box marks.
// 4. Write the kept boxes in order of group, then rank.

struct Box {
    float y_min, x_min, y_max, x_max, area;
};

__device__ inline Box read_box(const float* numbers, int centred) {
    const float a = numbers[0], b = numbers[1], c = numbers[2], d = numbers[3];
    Box box;
    if (centred) {  // x, y, width, height
        box.x_min = a - c / 2;
        box.x_max = a + c / 2;
        box.y_min = b - d / 2;
        box.y_max = b + d / 2;
    } else {  // any two opposite corners
        box.y_min = fminf(a, c);
        box.y_max = fmaxf(a, c);
        box.x_min = fminf(b, d);
        box.x_max = fmaxf(b, d);
    }
    box.area = (box.x_max - box.x_min) * (box.y_max - box.y_min);
    return box;
}

__device__ inline bool overlaps(const Box& a, const Box& b, float threshold) {
    const float width = fminf(a.x_max, b.x_max) - fmaxf(a.x_min, b.x_min);
    const float height = fminf(a.y_max, b.y_max) - fmaxf(a.y_min, b.y_min);
    if (width <= 0 || height <= 0) return false;
    const float shared = width * height, united = a.area + b.area - shared;
    return shared > 0 && a.area > 0 && b.area > 0 && united > 0 && shared / united > threshold;
}

// Ranking by counting is quadratic, as marking is, and needs no second pass. `tiles` blocks serve
// each group. `candidates` gets the number of boxes in the group that pass the score threshold.
extern "C" __global__ void nms_rank(
    const float* scores, int boxes, int tiles, int has_floor, float floor, int* order, int* candidates) {
    __shared__ float tile[THREADS];
    const i64 group = blockIdx.x / tiles;
    const int own = blockIdx.x % tiles * THREADS + threadIdx.x;
    scores += group * boxes;
    const float score = own < boxes ? scores[own] : 0;
    int rank = 0, passing = 0;
    for (int first = 0; first < boxes; first += THREADS) {
        if (first + (int)threadIdx.x < boxes) tile[threadIdx.x] = scores[first + threadIdx.x];
        __syncthreads();
        for (int k = 0; k < THREADS && first + k < boxes; ++k) {
            const float other = tile[k];
            const bool other_nan = other != other, own_nan = score != score;  // NaN ranks last
            const bool tie = other == score || (other_nan && own_nan);
            rank += other > score || (own_nan && !other_nan) || (tie && first + k < own);
            passing += !has_floor || other > floor;
        }
        __syncthreads();
    }
    if (own < boxes) order[group * boxes + rank] = own;
    if (own == 0) candidates[group] = passing;
}

// One thread per group, word and box; a warp's threads read the same 64 boxes.
// `marks` has the shape [groups, boxes, words]. Words below the diagonal are never written or read.
extern "C" __global__ void nms_mark(
    const float* corners, const int* order, const int* candidates, i64 groups, int classes,
    int boxes, int words, int centred, float threshold, u64* marks) {
    const i64 number = thread_number(), group = number / boxes / words;
    if (group >= groups) return;
    const int rank = number % boxes, word = number / boxes % words, count = candidates[group];
    if (rank >= count || word < rank / 64 || word * 64 >= count) return;
    corners += group / classes * boxes * 4;
    order += group * boxes;
    const Box own = read_box(corners + (i64)order[rank] * 4, centred);
    u64 bits = 0;
    for (int bit = 0; bit < 64 && word * 64 + bit < count; ++bit) {
        const int other = word * 64 + bit;
        if (other > rank && overlaps(read_box(corners + (i64)order[other] * 4, centred), own, threshold)) {
            bits |= 1ull << bit;
        }
    }
    marks[(group * boxes + rank) * words + word] = bits;
}

// One block per group. The kept boxes are moved to the front of `order`, and counted in `counts`.
extern "C" __global__ void nms_sweep(
    const u64* marks, const int* candidates, int boxes, int words, int limit, u64* removed,
    int* order, i64* counts) {
    __shared__ u64 diagonal[64], kept_bits;
    __shared__ int kept;
    const i64 group = blockIdx.x;
    const int count = candidates[group], used = (count + 63) / 64, own = threadIdx.x;
    marks += group * boxes * words;
    removed += group * words;
    order += group * boxes;
    for (int word = own; word < used; word += THREADS) removed[word] = 0;
    if (own == 0) kept = 0;
    __syncthreads();
    for (int word = 0; word < used && kept < limit; ++word) {
        const int first = word * 64;
        if (own < 64 && first + own < count) diagonal[own] = marks[(i64)(first + own) * words + word];
        __syncthreads();
        if (own == 0) {
            u64 gone = removed[word], bits = 0;
            for (int bit = 0; bit < 64 && first + bit < count && kept < limit; ++bit) {
                if (gone >> bit & 1) continue;
                bits |= 1ull << bit;
                gone |= diagonal[bit];
                order[kept++] = order[first + bit];
            }
            kept_bits = bits;
        }
        __syncthreads();
        for (int later = word + 1 + own; later < used; later += THREADS) {
            u64 gone = removed[later];
            for (int bit = 0; bit < 64; ++bit) {
                if (kept_bits >> bit & 1) gone |= marks[(i64)(first + bit) * words + later];
            }
            removed[later] = gone;
        }
        __syncthreads();
    }
    if (own == 0) counts[group] = kept;
}

// One block per group. Each row of `selected` is a batch item, a class and a box.
extern "C" __global__ void nms_write(const int* order, const i64* offsets, int classes, int boxes, i64* selected) {
    const i64 group = blockIdx.x, first = offsets[group];
    for (i64 index = threadIdx.x; index < offsets[group + 1] - first; index += THREADS) {
        i64* row = selected + (first + index) * 3;
        row[0] = group / classes;
        row[1] = group % classes;
        row[2] = order[group * boxes + index];
    }
}
