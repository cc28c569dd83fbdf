"""Finds a batch's distinct ids, pools their rows, and sums their gradients, in many tables.

The module takes plain arrays, so nothing is compiled against PyTorch. The input is a run of ids for
each of some *columns*. A *feature* reads one column from one table.
"""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from csrc.base cimport Array
from csrc.kernels cimport Bags, pool, unpool
from csrc.merge cimport keep_distinct, search_words
from stepwire._memory._recycling cimport new_array

import numpy as np

cnp.import_array()

ctypedef struct Feature:
    size_t table, column
    bint is_mean

# One table's part of a lookup.
ctypedef struct Share:
    size_t first_key, keys, first_float

ctypedef fused Length:
    int32_t
    int64_t


def offsets_of(const Length[::1] lengths, size_t ids):
    """Where each bag starts, and the last ends."""
    offsets = np.empty(lengths.shape[0] + 1, np.int64)
    cdef int64_t* out = <int64_t*>cnp.PyArray_DATA(offsets)
    cdef size_t n, total = 0
    out[0] = 0
    for n in range(<size_t>lengths.shape[0]):
        if <size_t><int64_t>lengths[n] > ids:
            raise ValueError(f"bag {n} has length {lengths[n]}, and there are {ids:,} ids in all")
        total += lengths[n]
        out[n + 1] = total
    if total > ids:
        raise ValueError(f"the lengths add up to {total:,}, and there are {ids:,} ids")
    return offsets


cdef class Layout:
    """A table is a name and a dim. A feature is a table's position, a column and `is_mean`."""

    cdef list names
    cdef Array[size_t] dims, by_table  # The latter lists the features, table by table.
    cdef Array[Feature] features
    cdef size_t feature_count, columns, width

    def __init__(self, tables, features):
        cdef size_t n, count = len(features)
        if not (
            self.dims.reserve(len(tables)) and self.features.reserve(count)
            and self.by_table.reserve(count)
        ):
            raise MemoryError
        self.names, self.feature_count = [name for name, _ in tables], count
        for n, (_, dim) in enumerate(tables):
            self.dims.data()[n] = dim
        for n, (table, column, is_mean) in enumerate(features):
            self.width += <size_t>tables[table][1]
            self.features.data()[n] = Feature(table, column, is_mean)
            self.columns = max(self.columns, <size_t>column + 1)
        ordered = sorted([(feature[0], n) for n, feature in enumerate(features)])
        for n, (_, position) in enumerate(ordered):
            self.by_table.data()[n] = position


cdef class Lookup:
    """Column c has `ids[starts[c]:starts[c + 1]]`. A pull of `keys` is to fill `rows`.

    The rows are views of `all_rows`. `allocate(floats)` gives that, and the sums of gradients.
    """

    cdef readonly dict keys, rows
    cdef readonly cnp.ndarray all_rows
    cdef Layout layout
    cdef object allocate
    cdef cnp.ndarray starts, all_keys, all_places
    cdef size_t id_count, floats
    cdef Array[Share] shares
    cdef Array[size_t] first_places  # Where each feature starts in `all_places`.

    def __init__(self, Layout layout not None, const int64_t[::1] ids, starts, allocate):
        self.layout, self.allocate, self.id_count = layout, allocate, ids.shape[0]
        self.starts = np.array(starts, np.int64)
        cdef size_t n, total = self.checked_total()
        self.all_keys, self.all_places = flat(total, cnp.NPY_INT64), flat(total, cnp.NPY_INT32)
        cdef cnp.ndarray room = flat(search_words(total), cnp.NPY_INT32)
        if not (
            self.shares.reserve(len(layout.names))
            and self.first_places.reserve(layout.feature_count)
        ):
            raise MemoryError
        memset(self.shares.data(), 0, len(layout.names) * sizeof(Share))
        with nogil:
            self.find_distinct(&ids[0], <uint32_t*>cnp.PyArray_DATA(room))
        self.all_rows, self.keys, self.rows = allocate(self.floats), {}, {}
        for n, name in enumerate(layout.names):
            self.keys[name] = self.keys_of(n)
            self.rows[name] = self.rows_of(n, self.all_rows)

    @property
    def places(self):
        """The row that each id of each feature has in its table's `rows`."""
        return self.all_places

    def spans(self):
        """Where each feature's ids are in `places`, and how many it has."""
        cdef size_t n
        return [
            (self.first_places.data()[n], self.count_of(n))
            for n in range(self.layout.feature_count)
        ]

    def pool(self, const int64_t[::1] offsets, const float[::1] weights):
        """Gives a row for each sample, with the features' bags side by side.

        Each column has as many bags, one column after another. With no offsets it gives the row of
        every id, feature after feature, as one flat array.
        """
        cdef size_t bags = self.checked_bags(offsets, weights)
        if offsets is None:
            out = flat(self.unpooled_floats(), cnp.NPY_FLOAT32)
        else:
            out = flat(bags * self.layout.width, cnp.NPY_FLOAT32).reshape(bags, self.layout.width)
        self.run(offsets, weights, bags, floats_of(self.all_rows), floats_of(out), False)
        return out

    def unpool(self, gradient, const int64_t[::1] offsets, const float[::1] weights):
        """Turns the gradient of what pool() gave into that of `all_rows`."""
        cdef size_t bags = self.checked_bags(offsets, weights)
        gradient = np.ascontiguousarray(gradient, np.float32)
        size = self.unpooled_floats() if offsets is None else bags * self.layout.width
        if gradient.size != size:
            raise ValueError(f"the gradient has {gradient.size:,} values, and not {size:,}")
        sums = self.allocate(self.floats)
        self.run(offsets, weights, bags, floats_of(sums), floats_of(gradient), True)
        return sums

    def by_table(self, cnp.ndarray floats not None):
        """Each table's keys, and its rows of an array like `all_rows`."""
        is_flat = cnp.PyArray_ISCARRAY(floats) and cnp.PyArray_TYPE(floats) == cnp.NPY_FLOAT32
        if not is_flat or <size_t>cnp.PyArray_SIZE(floats) != self.floats:
            raise ValueError("the array is not like all_rows")
        return [(keys, self.rows_of(n, floats)) for n, keys in enumerate(self.keys.values())]

    cdef size_t checked_total(self) except? 0:
        cdef const int64_t* starts = <const int64_t*>cnp.PyArray_DATA(self.starts)
        cdef size_t n, total = 0, count = cnp.PyArray_SIZE(self.starts)
        if count <= self.layout.columns or not is_ascending(starts, count, self.id_count):
            raise ValueError("the features' lengths or offsets do not fit their ids")
        for n in range(self.layout.feature_count):
            total += self.count_of(n)
        if total > INT32_MAX:
            raise ValueError(f"a batch has at most {INT32_MAX:,} ids, not {total:,}")
        return total

    cdef size_t checked_bags(self, const int64_t[::1] offsets, const float[::1] weights) except? 0:
        cdef const int64_t* starts = <const int64_t*>cnp.PyArray_DATA(self.starts)
        cdef size_t n, columns = cnp.PyArray_SIZE(self.starts) - 1
        if weights is not None and <size_t>weights.shape[0] != self.id_count:
            raise ValueError(f"there are {weights.shape[0]:,} weights for {self.id_count:,} ids")
        if offsets is None:
            return 0
        cdef size_t count = offsets.shape[0], bags = (max(count, 1) - 1) // columns
        cdef bint fits = count == bags * columns + 1
        for n in range(columns + 1):
            fits = fits and offsets[n * bags] == starts[n]
        if not (fits and is_ascending(&offsets[0], count, self.id_count)):
            raise ValueError("offsets must never fall, and every feature needs as many bags")
        return bags

    cdef inline const int64_t* span_of(self, size_t feature) noexcept nogil:
        cdef const int64_t* starts = <const int64_t*>cnp.PyArray_DATA(self.starts)
        return starts + self.layout.features.data()[feature].column

    cdef inline size_t count_of(self, size_t feature) noexcept nogil:
        return self.span_of(feature)[1] - self.span_of(feature)[0]

    cdef inline size_t table_of(self, size_t feature) noexcept nogil:
        return self.layout.features.data()[feature].table

    cdef size_t unpooled_floats(self) noexcept nogil:
        cdef size_t n, floats = 0
        for n in range(self.layout.feature_count):
            floats += self.count_of(n) * self.layout.dims.data()[self.table_of(n)]
        return floats

    cdef void find_distinct(self, const int64_t* ids, uint32_t* room) noexcept nogil:
        cdef uint64_t* keys = <uint64_t*>cnp.PyArray_DATA(self.all_keys)
        cdef uint32_t* places = <uint32_t*>cnp.PyArray_DATA(self.all_places)
        cdef const size_t* order = self.layout.by_table.data()
        cdef size_t n, feature, table, count, first_key = 0, first_place = 0, held = 0
        for n in range(self.layout.feature_count):
            feature, table = order[n], self.table_of(order[n])
            self.first_places.data()[feature] = first_place + held
            if count := self.count_of(feature):
                memcpy(keys + first_key + held, ids + self.span_of(feature)[0], count * 8)
            held += count
            if n + 1 < self.layout.feature_count and self.table_of(order[n + 1]) == table:
                continue
            count = keep_distinct(keys + first_key, held, places + first_place, room)
            self.shares.data()[table] = Share(first_key, count, self.floats)
            self.floats += count * self.layout.dims.data()[table]
            first_key, first_place, held = first_key + count, first_place + held, 0

    cdef void run(
        self, const int64_t[::1] offsets, const float[::1] weights, size_t count, float* rows,
        float* out, bint is_backward,
    ) noexcept:
        cdef const uint32_t* places = <const uint32_t*>cnp.PyArray_DATA(self.all_places)
        cdef bint is_pooled = offsets is not None, is_weighted = weights is not None
        cdef size_t n, dim, cleared = 0
        cdef Feature feature
        cdef Share share
        cdef Bags bags
        with nogil:
            for n in range(self.layout.feature_count):
                feature = self.layout.features.data()[n]
                share = self.shares.data()[feature.table]
                dim = self.layout.dims.data()[feature.table]
                bags = Bags(places + self.first_places.data()[n], NULL, NULL, 0, dim, dim, False)
                bags.count = count if is_pooled else self.count_of(n)
                if is_pooled:
                    bags.offsets, bags.is_mean = &offsets[feature.column * count], feature.is_mean
                    bags.stride = self.layout.width
                if is_weighted:
                    bags.weights = &weights[self.span_of(n)[0]]
                if is_backward:
                    # Sums are cleared as they are reached, so that they are then in the cache.
                    cleared = clear(rows, cleared, share.first_float + share.keys * dim)
                    unpool(&bags, out, rows + share.first_float)
                else:
                    pool(&bags, rows + share.first_float, out)
                out += dim if is_pooled else dim * bags.count

    cdef cnp.ndarray keys_of(self, size_t table):
        cdef Share share = self.shares.data()[table]
        cdef cnp.npy_intp size = share.keys
        return view_of(self.all_keys, share.first_key * sizeof(int64_t), 1, &size)

    cdef cnp.ndarray rows_of(self, size_t table, cnp.ndarray floats):
        cdef Share share = self.shares.data()[table]
        cdef cnp.npy_intp[2] shape = [share.keys, self.layout.dims.data()[table]]
        return view_of(floats, share.first_float * sizeof(float), 2, shape)


cdef cnp.ndarray flat(cnp.npy_intp count, int kind):
    return new_array(1, &count, kind, count * (8 if kind == cnp.NPY_INT64 else 4))


cdef inline float* floats_of(cnp.ndarray array) noexcept:
    return <float*>cnp.PyArray_DATA(array)


cdef inline size_t clear(float* floats, size_t start, size_t end) noexcept nogil:
    if end > start:
        memset(floats + start, 0, (end - start) * sizeof(float))
    return max(start, end)


cdef bint is_ascending(const int64_t* values, size_t count, size_t limit) noexcept:
    cdef size_t n
    cdef int falls = 0
    for n in range(1, count):
        falls |= values[n] < values[n - 1]
    return not falls and values[0] >= 0 and <size_t>values[count - 1] <= limit


cdef cnp.ndarray view_of(cnp.ndarray whole, size_t at, int axes, cnp.npy_intp* shape):
    cdef cnp.ndarray view = cnp.PyArray_SimpleNewFromData(
        axes, shape, cnp.PyArray_TYPE(whole), <char*>cnp.PyArray_DATA(whole) + at
    )
    cnp.set_array_base(view, whole)
    return view
