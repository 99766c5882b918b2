"""BLAS on blocks of larger arrays, for Numba kernels.

Numba's ``np.dot`` needs contiguous operands, and each view that it takes updates a reference count
atomically, which costs more than the product of two small blocks. So the kernels address blocks by
pointer and leading dimension, in column-major order. A pointer does not keep its array alive: take
it only from an argument of the outermost kernel.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from bayesq.linalg.rows import compile_kernel

type Pointer = Any

PLAIN, TRANSPOSED = ord("N"), ord("T")
_PREFETCH_DISTANCE = 4  # rows, which together take about as long as one access to main memory
_RIGHT, _LOWER, _UNIT = ord("R"), ord("L"), ord("U")


def _type_pointer(_: Any, base: Any, offset: Any) -> Any:
    """The address of entry ``offset`` of a contiguous array, or of a pointer's target."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the address computation."""
        start = arguments[0]
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(base.dtype)(base, types.intp), generate


get_pointer: Any = intrinsic(_type_pointer)


def _type_prefetch(_: Any, pointer: Any) -> Any:
    """Start loading the cache line at ``pointer``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit LLVM's hint for reading data with high locality."""
        address, flag = builder.bitcast(arguments[0], cgutils.voidptr_t), ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        builder.call(hint, [address, flag(0), flag(3), flag(1)])
        return context.get_dummy_value()

    return types.none(pointer), generate


_prefetch: Any = intrinsic(_type_prefetch)


@compile_kernel
def prefetch_row(
    upcoming: Pointer, count: int, indptr: Pointer, indices: Pointer, values: Pointer,
    first: Pointer, second: Pointer,
) -> None:  # fmt: skip
    """Prefetch CSR rows ahead of their use, with their entries of two vectors.

    ``upcoming`` lists the next ``count`` rows. Out of memory order each would miss the cache.
    """
    if count > 2 * _PREFETCH_DISTANCE:
        _prefetch(get_pointer(indptr, upcoming[2 * _PREFETCH_DISTANCE]))
        row = upcoming[_PREFETCH_DISTANCE]
        _prefetch(get_pointer(first, row))
        _prefetch(get_pointer(second, row))
        for entry in (indptr[row], indptr[row + 1] - 1):
            _prefetch(get_pointer(indices, entry))
            _prefetch(get_pointer(values, entry))


def _bind_routine(name: str) -> Any:
    """SciPy's routine as a function of a tuple. It is linked by name, so kernels can be cached."""
    symbol = f"bayesq_{name}"
    binding.add_symbol(symbol, get_cython_function_address("scipy.linalg.cython_blas", name))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        """Emit the call."""
        # Fortran takes scalars by reference. On little-endian processors, a 64-bit integer also
        # serves as a 32-bit one or as a character.
        references = [
            value if isinstance(kind, types.CPointer) else cgutils.alloca_once_value(builder, value)
            for kind, value in zip(
                signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True
            )
        ]
        prototype = ir.FunctionType(ir.VoidType(), [each.type for each in references])
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), references)
        return context.get_dummy_value()

    return intrinsic(lambda _, arguments: (types.none(arguments), generate))


_dgemm, _dtrsm, _dtrmm = map(_bind_routine, ["dgemm", "dtrsm", "dtrmm"])


@compile_kernel
def add_product(
    a_form: int, b_form: int, height: int, width: int, depth: int, scale: float,
    a: Pointer, a_stride: int, b: Pointer, b_stride: int, c: Pointer, c_stride: int,
) -> None:  # fmt: skip
    """``C += scale A B`` for a (height, width) ``C``; each form is `PLAIN` or `TRANSPOSED`."""
    _dgemm(
        (a_form, b_form, height, width, depth, scale, a, a_stride, b, b_stride, 1.0, c, c_stride)
    )


@compile_kernel
def apply_unit_lower(
    inverted: bool, form: int, height: int, width: int, lower: Pointer, stride: int, x: Pointer
) -> None:
    """Multiply a contiguous ``x`` from the right by a unit lower triangle, or by its inverse."""
    arguments = (_RIGHT, _LOWER, form, _UNIT, height, width, 1.0, lower, stride, x, height)
    if inverted:
        _dtrsm(arguments)
    else:
        _dtrmm(arguments)
