"""The two matrix products of a pass over a block, with their running sums held in registers.

The features T are never stored: feature f is `factors[pairs[f, 0]] * factors[pairs[f, 1]]`, formed as it is
needed. One multiplication costs less than a trip to the cache, and the factors of a block are far fewer.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from .compiling import intrinsic
from .simd import LANES, Vector

BLOCK = 256  # Rows of data in a block.
PITCH = BLOCK + LANES  # Row length of a block's arrays. A power of two would crowd them into few cache sets.

# A tile of running sums, _TILE_HEIGHT states by TILE_WIDTH vectors (or features), just fills the registers.
# Without AVX-512 its vectors are shorter than elsewhere, which leaves room to use each load twice.
_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[-1]
_TILE_HEIGHT, _TILE_LANES = (10, 8) if _HAS_AVX512 else (6, 4)
TILE_WIDTH = 2
_TILE_FLOATS = ir.VectorType(ir.DoubleType(), _TILE_LANES)

_index = cgutils.intp_t


class _Tiles:
    """Generates code for the products, on tiles of consecutive states."""

    def __init__(
        self, context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]
    ) -> None:
        factors, pairs, by_feature, by_row = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, values, strict=True)
        )
        self.builder = builder
        self.factors, self.pairs = factors.data, pairs.data
        self.by_feature = by_feature.data  # [features, states]
        self.by_row = by_row.data  # [states, PITCH]
        self.features, self.states = cgutils.unpack_tuple(builder, by_feature.shape)

    def cover_states(self, emit_tile: Callable[[ir.Value, int], None]) -> None:
        """Cut the states into the fewest tiles, as equal as can be, and run the code for each height."""
        builder = self.builder
        count = builder.udiv(builder.add(self.states, _index(_TILE_HEIGHT - 1)), _index(_TILE_HEIGHT))
        with cgutils.for_range(builder, count) as tile:
            start, stop = (
                builder.udiv(builder.mul(self.states, edge), count)
                for edge in (tile.index, builder.add(tile.index, _index(1)))
            )
            done = builder.append_basic_block("done")
            switch = builder.switch(builder.sub(stop, start), done)
            for height in range(1, _TILE_HEIGHT + 1):
                case = builder.append_basic_block(f"height_{height}")
                switch.add_case(_index(height), case)
                builder.position_at_end(case)
                emit_tile(start, height)
                builder.branch(done)
            builder.position_at_end(done)

    def score(self, first_state: ir.Value, height: int) -> None:
        builder = self.builder
        for row in self._loop(_index(BLOCK), TILE_WIDTH * _TILE_LANES):
            sums = self._zeros(height)
            for feature in self._loop(self.features, 1):
                left, right = self._factors_of(feature, 0)
                values = [self._load(left, row, at) * self._load(right, row, at) for at in self._vectors()]
                natural = self._cell(self.by_feature, feature, self.states, first_state)
                for state in range(height):
                    coefficient = builder.load(builder.gep(natural, [_index(state)]))
                    self._add_products(sums[state], Vector.repeat(builder, coefficient, _TILE_FLOATS), values)
            scores = self._cell(self.by_row, first_state, _index(PITCH), row)
            for state in range(height):
                for at, total in zip(self._vectors(), sums[state], strict=True):
                    self._read(total).store(builder.gep(scores, [_index(state * PITCH + at)]))

    def accumulate(self, first_state: ir.Value, height: int) -> None:
        builder = self.builder
        shares = self._cell(self.by_row, first_state, _index(PITCH), _index(0))
        for feature in self._loop(self.features, TILE_WIDTH):
            sums = self._zeros(height)
            pairs = [self._factors_of(feature, offset) for offset in range(TILE_WIDTH)]
            for row in self._loop(_index(BLOCK), _TILE_LANES):
                values = [self._load(left, row, 0) * self._load(right, row, 0) for left, right in pairs]
                for state in range(height):
                    self._add_products(sums[state], self._load(shares, row, state * PITCH), values)
            for offset in range(TILE_WIDTH):
                target = self._cell(
                    self.by_feature, builder.add(feature, _index(offset)), self.states, first_state
                )
                for state in range(0, height, _TILE_LANES):
                    totals = _totals([self._read(row[offset]) for row in sums[state : state + _TILE_LANES]])
                    address = builder.gep(target, [_index(state)])
                    (Vector.load(builder, address, totals.value.type) + totals).store(address)

    def _loop(self, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        """Emit the body of a `for` over this once, as the body of a loop in the generated code."""
        with cgutils.for_range_slice(self.builder, _index(0), stop, _index(step)) as (index, _):
            yield index

    @staticmethod
    def _vectors() -> range:
        return range(0, TILE_WIDTH * _TILE_LANES, _TILE_LANES)

    def _zeros(self, height: int) -> list[list[ir.Value]]:
        """A tile of local variables, which LLVM keeps in registers."""
        return [
            [cgutils.alloca_once(self.builder, _TILE_FLOATS, zfill=True) for _ in range(TILE_WIDTH)]
            for _ in range(height)
        ]

    def _cell(self, matrix: ir.Value, row: ir.Value, pitch: ir.Value, column: ir.Value) -> ir.Value:
        return self.builder.gep(matrix, [self.builder.add(self.builder.mul(row, pitch), column)])

    def _read(self, address: ir.Value) -> Vector:
        return Vector.load(self.builder, address, _TILE_FLOATS)

    def _load(self, array: ir.Value, index: ir.Value, offset: int) -> Vector:
        return self._read(self.builder.gep(self.builder.gep(array, [index]), [_index(offset)]))

    def _factors_of(self, feature: ir.Value, offset: int) -> list[ir.Value]:
        """The addresses of the two factors of feature number `feature + offset`."""
        cells = [self._cell(self.pairs, feature, _index(2), _index(2 * offset + side)) for side in range(2)]
        return [self._cell(self.factors, self.builder.load(cell), _index(PITCH), _index(0)) for cell in cells]

    def _add_products(self, sums: list[ir.Value], common: Vector, values: list[Vector]) -> None:
        for total, value in zip(sums, values, strict=True):
            (common * value + self._read(total)).store(total)


def _totals(vectors: list[Vector]) -> Vector:
    """The sum across the lanes of each of up to _TILE_LANES vectors, as the lanes of one short vector."""
    count = len(vectors)
    for _ in range(_TILE_LANES.bit_length() - 1):
        padded = [*vectors, vectors[-1]]
        vectors = [
            left.shuffle(right, range(0, 2 * _TILE_LANES, 2))
            + left.shuffle(right, range(1, 2 * _TILE_LANES, 2))
            for left, right in zip(padded[::2], padded[1::2], strict=False)
        ]
    return vectors[0].shuffle(vectors[0], range(count))


def _tiled(method: Callable[[_Tiles, ir.Value, int], None], *arguments: types.Array) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> None:
        tiles = _Tiles(context, builder, signature, values)
        tiles.cover_states(lambda first_state, height: method(tiles, first_state, height))

    return types.none(*arguments), lower


@intrinsic
def score(typing_context: Any, factors: Any, pairs: Any, natural: Any, scores: Any) -> Any:
    """scores[state, row] = sum over f of natural[f, state] * T[f, row]."""
    return _tiled(_Tiles.score, factors, pairs, natural, scores)


@intrinsic
def accumulate(typing_context: Any, factors: Any, pairs: Any, sums: Any, shares: Any) -> Any:
    """sums[f, state] += sum over rows of shares[state, row] * T[f, row], for whole tiles of features."""
    return _tiled(_Tiles.accumulate, factors, pairs, sums, shares)
