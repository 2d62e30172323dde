"""The Triton kernels that repeat blocks.py. Floats come as their bits, and tensors with their strides."""

import triton
import triton.language as tl

from accuracy_kit_kernels.flash import settings
from accuracy_kit_kernels.triton_tools import INFINITY, Value

_KEYS, _NO_SCORE, _LOG2_E = map(tl.constexpr, (settings.KEYS, settings.NO_SCORE, settings.LOG2_E))
_CUBIC, _SQUARE, _LINEAR, _CONSTANT = map(tl.constexpr, settings.POLYNOMIAL)
_FIRST_MIXER, _SECOND_MIXER, _THIRD_MIXER = map(tl.constexpr, settings.MIXERS)

# fmt: off


@triton.jit
def _float(bits: Value) -> Value:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _exp2(powers: Value) -> Value:
    """The GPU's one NaN has all its bits set, and so gives an infinity."""
    bits = (tl.maximum(powers, -127.0, propagate_nan=tl.PropagateNan.ALL) + 383.0).to(tl.int32, bitcast=True) << 8
    fraction = _float((bits & 0x007FFFFF) | 0x3F800000) - 1.0
    value = tl.fma(tl.fma(tl.fma(fraction, _CUBIC, _SQUARE), fraction, _LINEAR), fraction, _CONSTANT)
    return value * _float(bits & 0x7F800000)


@triton.jit
def _load(
    start: Value, stride: Value, places: Value, length: Value, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> Value:
    width = tl.arange(0, PADDED)[None, :]
    is_inside = places[:, None] < length
    if WIDTH < PADDED:
        is_inside = is_inside & (width < WIDTH)
    return tl.load(start + places.to(tl.int64)[:, None] * stride + width, is_inside, 0.0)


@triton.jit
def _store(start: Value, stride: Value, places: Value, is_kept: Value, values: Value, WIDTH: tl.constexpr) -> None:
    width = tl.arange(0, values.shape[1])[None, :]
    pointers = start + places.to(tl.int64)[:, None] * stride + width
    tl.store(pointers, values.to(start.dtype.element_ty), is_kept[:, None] & (width < WIDTH))


@triton.jit
def _masked(
    scores: Value, row: Value, column: Value, queries: Value, keys: Value,
    mask: Value, offset: Value, mask_query: Value, mask_key: Value, floor: Value, CAUSAL: tl.constexpr,
) -> Value:
    is_visible = (row < queries) & (column < keys)
    if CAUSAL:
        is_visible = is_visible & (column <= row)
    if mask is not None:
        own = tl.load(mask + offset + row.to(tl.int64) * mask_query + column.to(tl.int64) * mask_key, is_visible, 0)
        if own.dtype == tl.int8:
            is_visible = own != 0
        else:
            is_visible = is_visible & ~(own.to(tl.float32) <= _float(floor))
            scores = scores + own.to(tl.float32) * _LOG2_E
    return tl.where(is_visible, scores, -INFINITY)


@triton.jit
def _is_kept(
    number: Value, row: Value, column: Value, queries: Value, keys: Value, seed: Value, other: Value, threshold: Value
) -> Value:
    bits = ((number * queries + row) * keys).to(tl.uint32) + column.to(tl.uint32)
    bits = bits * tl.full((), _FIRST_MIXER, tl.uint32) + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * tl.full((), _SECOND_MIXER, tl.uint32)
    bits = ((bits ^ (bits >> 13)) + other.to(tl.uint32)) * tl.full((), _THIRD_MIXER, tl.uint32)
    return (bits >> 8).to(tl.int32) >= (threshold >> 4)


@triton.jit
def _span(spans: Value, offset: Value, places: Value, length: Value, beyond: Value) -> Value:
    """Where a line sees nothing, its span begins beyond the end and ends at 0."""
    first = tl.load(spans + offset + 2 * places, places < length, beyond)
    end = tl.load(spans + offset + 2 * places + 1, places < length, 0)
    return first, tl.where(end > first, end, 0)


@triton.jit
def forward(
    query: Value, query_batch: Value, query_head: Value, query_place: Value,
    key: Value, key_batch: Value, key_head: Value, key_place: Value,
    value: Value, value_batch: Value, value_head: Value, value_place: Value,
    result: Value, result_batch: Value, result_head: Value, result_place: Value,
    tops: Value, shares: Value,
    mask: Value, mask_batch: Value, mask_head: Value, mask_query: Value, mask_key: Value,
    spans: Value, spans_batch: Value, spans_head: Value,
    heads: Value, sharing: Value, queries: Value, keys: Value,
    factor: Value, scale: Value, gain: Value, floor: Value, seed: Value, other_seed: Value, threshold: Value,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, CAUSAL: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    strips = tl.cdiv(queries, ROWS)
    number, first_row = tl.program_id(0) // strips, (strips - 1 - tl.program_id(0) % strips) * ROWS  # the longest first
    batch, head = (number // heads).to(tl.int64), (number % heads).to(tl.int64)
    rows = first_row + tl.arange(0, ROWS)
    key += batch * key_batch + head // sharing * key_head
    value += batch * value_batch + head // sharing * value_head
    result += batch * result_batch + head * result_head
    asking = _load(query + batch * query_batch + head * query_head, query_place, rows, queries, WIDTH, PADDED)
    if mask is not None:
        firsts, ends = _span(spans, batch * spans_batch + head * spans_head, rows, queries, keys)
    else:
        firsts = tl.zeros((ROWS,), tl.int32)
        ends = tl.minimum(rows + 1, keys) if CAUSAL else firsts + keys
    # Rows whose keys begin elsewhere have other blocks, and so take another turn.
    origin = tl.min(firsts)
    while origin <= keys:
        end = tl.max(tl.where(firsts == origin, ends, 0))
        top = tl.full((ROWS,), _NO_SCORE, tl.float32)
        mass, total = tl.zeros((ROWS, 16), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
        for start in range(origin, end, _KEYS):
            columns = start + tl.arange(0, _KEYS)
            scores = tl.dot(asking, tl.trans(_load(key, key_place, columns, keys, WIDTH, PADDED))) * _float(factor)
            if (mask is not None) or start + _KEYS > (tl.minimum(first_row + 1, keys) if CAUSAL else keys):
                scores = _masked(
                    scores, rows[:, None], columns[None, :], queries, keys,
                    mask, batch * mask_batch + head * mask_head, mask_query, mask_key, floor, CAUSAL,
                )
            new_top = tl.maximum(top, tl.max(scores, 1))
            fade = _exp2(top - new_top)[:, None]
            weights = _exp2(scores - new_top[:, None]).to(asking.dtype)
            mass = tl.dot(weights, tl.full((_KEYS, 16), 1.0, asking.dtype), mass * fade)
            if DROPS:
                is_kept = _is_kept(number, rows[:, None], columns[None, :], queries, keys, seed, other_seed, threshold)
                weights = tl.where(is_kept, weights, tl.zeros_like(weights))
            total = tl.dot(weights, _load(value, value_place, columns, keys, WIDTH, PADDED), total * fade)
            top = new_top
        whole = tl.max(mass, 1)
        share = tl.where(whole == 0, 0.0, tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), whole))
        is_done = (firsts == origin) & (rows < queries)
        _store(result, result_place, rows, is_done, total * (share * _float(gain))[:, None], WIDTH)
        tl.store(tops + number.to(tl.int64) * queries + rows, top, is_done)
        tl.store(shares + number.to(tl.int64) * queries + rows, share, is_done)
        origin = tl.min(tl.where(firsts > origin, firsts, keys + 1))


@triton.jit
def of_queries(
    query: Value, query_batch: Value, query_head: Value, query_place: Value,
    key: Value, key_batch: Value, key_head: Value, key_place: Value,
    value: Value, value_batch: Value, value_head: Value, value_place: Value,
    gradient: Value, gradient_batch: Value, gradient_head: Value, gradient_place: Value,
    tops: Value, shares: Value, owns: Value,
    result: Value, result_batch: Value, result_head: Value, result_place: Value,
    target: Value, target_batch: Value, target_head: Value, target_place: Value,
    mask: Value, mask_batch: Value, mask_head: Value, mask_query: Value, mask_key: Value,
    spans: Value, spans_batch: Value, spans_head: Value,
    heads: Value, sharing: Value, queries: Value, keys: Value,
    factor: Value, scale: Value, gain: Value, floor: Value, seed: Value, other_seed: Value, threshold: Value,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, CAUSAL: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It also leaves each query's product of result and gradient in `owns`."""
    strips = tl.cdiv(queries, ROWS)
    number, first_row = tl.program_id(0) // strips, (strips - 1 - tl.program_id(0) % strips) * ROWS
    batch, head = (number // heads).to(tl.int64), (number % heads).to(tl.int64)
    rows = first_row + tl.arange(0, ROWS)
    key += batch * key_batch + head // sharing * key_head
    value += batch * value_batch + head // sharing * value_head
    asking = _load(query + batch * query_batch + head * query_head, query_place, rows, queries, WIDTH, PADDED)
    pull = _load(gradient + batch * gradient_batch + head * gradient_head, gradient_place, rows, queries, WIDTH, PADDED)
    answer = _load(result + batch * result_batch + head * result_head, result_place, rows, queries, WIDTH, PADDED)
    own = tl.sum(tl.where(rows[:, None] == rows[None, :], tl.dot(pull, tl.trans(answer)), 0.0), 1)
    places = number.to(tl.int64) * queries + rows
    tl.store(owns + places, own, rows < queries)
    top, share = tl.load(tops + places, rows < queries, 0.0), tl.load(shares + places, rows < queries, 0.0)
    if mask is not None:
        firsts, ends = _span(spans, batch * spans_batch + head * spans_head, rows, queries, keys)
        first, end = tl.min(firsts) // COLUMNS * COLUMNS, tl.max(ends)
    else:
        first, end = 0, tl.minimum(first_row + ROWS, keys) if CAUSAL else keys
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for start in range(first, end, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        offering = _load(key, key_place, columns, keys, WIDTH, PADDED)
        scores = tl.dot(asking, tl.trans(offering)) * _float(factor)
        if (mask is not None) or start + COLUMNS > (tl.minimum(first_row + 1, keys) if CAUSAL else keys):
            scores = _masked(
                scores, rows[:, None], columns[None, :], queries, keys,
                mask, batch * mask_batch + head * mask_head, mask_query, mask_key, floor, CAUSAL,
            )
        chances = _exp2(scores - top[:, None]) * share[:, None]
        of_chances = tl.dot(pull, tl.trans(_load(value, value_place, columns, keys, WIDTH, PADDED)))
        if DROPS:
            is_kept = _is_kept(number, rows[:, None], columns[None, :], queries, keys, seed, other_seed, threshold)
            of_chances = tl.where(is_kept, of_chances * _float(gain), 0.0)
        total = tl.dot((chances * (of_chances - own[:, None])).to(asking.dtype), offering, total)
    target += batch * target_batch + head * target_head
    _store(target, target_place, rows, rows < queries, total * _float(scale), WIDTH)


@triton.jit
def of_keys(
    query: Value, query_batch: Value, query_head: Value, query_place: Value,
    key: Value, key_batch: Value, key_head: Value, key_place: Value,
    value: Value, value_batch: Value, value_head: Value, value_place: Value,
    gradient: Value, gradient_batch: Value, gradient_head: Value, gradient_place: Value,
    tops: Value, shares: Value, owns: Value,
    of_key: Value, of_key_batch: Value, of_key_head: Value, of_key_place: Value,
    of_value: Value, of_value_batch: Value, of_value_head: Value, of_value_place: Value,
    mask: Value, mask_batch: Value, mask_head: Value, mask_query: Value, mask_key: Value,
    spans: Value, spans_batch: Value, spans_head: Value,
    heads: Value, sharing: Value, queries: Value, keys: Value,
    factor: Value, scale: Value, gain: Value, floor: Value, seed: Value, other_seed: Value, threshold: Value,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, CAUSAL: tl.constexpr, DROPS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Its tiles are transposed: a key to each line."""
    strips, groups = tl.cdiv(keys, COLUMNS), heads // sharing
    owner, first_column = (tl.program_id(0) // strips).to(tl.int64), tl.program_id(0) % strips * COLUMNS
    batch, group = owner // groups, owner % groups
    columns = first_column + tl.arange(0, COLUMNS)
    offering = _load(key + batch * key_batch + group * key_head, key_place, columns, keys, WIDTH, PADDED)
    holding = _load(value + batch * value_batch + group * value_head, value_place, columns, keys, WIDTH, PADDED)
    for_key, for_value = tl.zeros((COLUMNS, PADDED), tl.float32), tl.zeros((COLUMNS, PADDED), tl.float32)
    for member in range(sharing):
        head = group * sharing + member
        number, pulls = batch * heads + head, gradient + batch * gradient_batch + head * gradient_head
        if mask is not None:
            firsts, ends = _span(spans, batch * spans_batch + head * spans_head, columns, keys, queries)
            first, end = tl.min(firsts) // ROWS * ROWS, tl.max(ends)
        else:
            first, end = first_column if CAUSAL else 0, queries
        for start in range(first, end, ROWS):
            rows = start + tl.arange(0, ROWS)
            asking = _load(query + batch * query_batch + head * query_head, query_place, rows, queries, WIDTH, PADDED)
            pull = _load(pulls, gradient_place, rows, queries, WIDTH, PADDED)
            places, is_row = number * queries + rows, rows < queries
            top, share = tl.load(tops + places, is_row, 0.0), tl.load(shares + places, is_row, 0.0)
            scores = tl.dot(offering, tl.trans(asking)) * _float(factor)
            if (mask is not None) or first_column + COLUMNS > (tl.minimum(start + 1, keys) if CAUSAL else keys):
                scores = _masked(
                    scores, rows[None, :], columns[:, None], queries, keys,
                    mask, batch * mask_batch + head * mask_head, mask_query, mask_key, floor, CAUSAL,
                )
            chances = _exp2(scores - top[None, :]) * share[None, :]
            weights, of_chances = chances, tl.dot(holding, tl.trans(pull))
            if DROPS:
                is_kept = _is_kept(number, rows[None, :], columns[:, None], queries, keys, seed, other_seed, threshold)
                weights = tl.where(is_kept, chances * _float(gain), 0.0)
                of_chances = tl.where(is_kept, of_chances * _float(gain), 0.0)
            for_value = tl.dot(weights.to(asking.dtype), pull, for_value)
            of_scores = chances * (of_chances - tl.load(owns + places, is_row, 0.0)[None, :])
            for_key = tl.dot(of_scores.to(asking.dtype), asking, for_key)
    is_key = columns < keys
    of_key += batch * of_key_batch + group * of_key_head
    _store(of_key, of_key_place, columns, is_key, for_key * _float(scale), WIDTH)
    _store(of_value + batch * of_value_batch + group * of_value_head, of_value_place, columns, is_key, for_value, WIDTH)
