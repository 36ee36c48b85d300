"""The records that the host and the kernels share. None of them needs Triton."""

from typing import Any, NamedTuple


class Coding(NamedTuple):
    """How the main loop reads one operand.

    `scaled` says when its block scales multiply: each `"value"` before the dot, each `"step"`'s
    partial sums, or the sums at the `"end"`. A scale covers `rows` by `group` values, and a group
    of 0 is the whole row. The codes are loaded as words that hold `packed` of them, and
    decoded to `planes` tiles, unless they are `native`: the dot's type as they stand.
    """

    code: str = "dense"
    scale: str = "float"
    scaled: str = "never"
    rows: int = 1
    group: int = 0
    swizzled: bool = False
    packed: int = 1
    planes: int = 1
    native: bool = False


class Tile(NamedTuple):
    """A program's share of the work, and its arithmetic.

    `dot` is the type that tensor cores are fed. `promote` adds each step's sums in float32 outside
    them. `ptx` says that the target is NVIDIA's, `converts_e4m3` that the hardware widens E4M3,
    and `ragged` that `k` does not divide K. `experts` offsets are read at a time, and `splits`
    bounds the partial products to add.
    """

    m: int
    n: int
    k: int = 0
    dot: str = "fp32"
    precision: str = "ieee"
    promote: bool = False
    ptx: bool = False
    converts_e4m3: bool = False
    ragged: bool = False
    experts: int = 0
    splits: int = 1


class Finish(NamedTuple):
    """The activation. `run` is the columns in each run of a GLU's gates, and 0 for halves."""

    function: str = "none"
    gated: bool = False
    backward: bool = False
    run: int = 0


class Rounding(NamedTuple):
    """How the quantize pass rounds. It reads `chunk` values at a time. `group` is as above."""

    code: str
    scale: str
    largest: float
    group: int
    chunk: int
    swizzled: bool


# The rest are kernels' arguments. The host fills each with types to compile, and with values to
# launch. A field that a problem does not use is None in both.


class Addresses(NamedTuple):
    """An operand's tensors. `codes` holds a dense operand's values."""

    codes: Any
    scales: Any = None
    zeros: Any = None
    g_idx: Any = None
    global_scale: Any = None
    rows_per_g_idx: Any = None
    mins: Any = None
    high: Any = None
    super_scales: Any = None
    super_mins: Any = None


class Strides(NamedTuple):
    """In elements, with the operand seen as a stack of matrices that have `height` rows.

    A quantized `x` whose parts all go by its flattened rows has no `height`.
    """

    matrix: Any
    row: Any
    column: Any
    height: Any = None
    scale_matrix: Any = None
    scale_row: Any = None
    global_matrix: Any = None
    global_row: Any = None


class Sizes(NamedTuple):
    """`m` and `groups` are the problem's. `row_tiles` counts the tiles of every group."""

    m: Any
    n: Any
    k: Any
    groups: Any
    row_tiles: Any


class Outputs(NamedTuple):
    """The output and the call's extras. `alpha` is a float, and `alphas` a tensor."""

    out: Any
    offsets: Any = None
    bias: Any = None
    alpha: Any = None
    alphas: Any = None
    row_scale: Any = None
    residual: Any = None
    saved: Any = None


class Parameters(NamedTuple):
    """A GLU's numbers, in the order of its fields, and the strides from one group to the next."""

    first: Any = None
    second: Any = None
    third: Any = None
    bias_stride: Any = None
    alpha_stride: Any = None
