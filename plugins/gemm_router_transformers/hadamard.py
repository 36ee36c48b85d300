"""The Hadamard transform that GPTQModel's `rotation` leaves to be applied to a layer's input.

For a width of `order * 2**j` it is the Kronecker product of a Hadamard matrix of that order with
Sylvester's. The file does not hold the first, so each is built here just as GPTQModel has it.
"""

import torch

import gemm_router as gr

_ORDERS = (172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12, 1)  # the first that divides is taken
# Williamson's construction takes four symmetric circulant matrices. These begin their first rows.
_WILLIAMSON = {
    52: "+-+--++ +---+++ ++-+--+ +----+-",
    156: "+++--+-+-----+--++-- ++++---+--++----+-+- +++--++-+---+-+--+-- +---++-+-+-----+++-+",
    172: "+---++--++++-+-+++-++- ++-++++++----+-+--++-+ "
    "+++-+-++--+-+-++++-+-- ++---++++-+--+--++----",
}


def _circulant(row: list[int]) -> torch.Tensor:
    first = torch.tensor(row, dtype=torch.float32, device="cpu")
    return torch.stack([first.roll(shift) for shift in range(len(row))])


def _blocks(*rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.cat(row, 1) for row in rows])


def _conference(prime: int) -> torch.Tensor:
    """Paley's matrix of quadratic characters, with a border of ones."""
    squares = {number * number % prime for number in range(prime)}
    core = _circulant([0, *(1 if number in squares else -1 for number in range(1, prime))])
    return torch.nn.functional.pad(core, (1, 0, 1, 0), value=1).fill_diagonal_(0)


def _matrix(order: int) -> torch.Tensor:
    if order == 1:
        return _circulant([1])
    if order in _WILLIAMSON:
        halves = ([int(f"{sign}1") for sign in half] for half in _WILLIAMSON[order].split())
        a, b, c, d = (_circulant(half + half[:0:-1]) for half in halves)
        return _blocks([a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a])
    if order in (28, 36):  # Paley's second construction
        plus, minus = (_conference(order // 2 - 1).fill_diagonal_(value) for value in (1, -1))
        return _blocks([plus, minus], [minus, -plus])
    if order in _ORDERS and order != 40:  # and his first
        matrix = (-_conference(order - 1)).fill_diagonal_(1)
        matrix[:, 0] = 1
        return matrix
    half = _matrix(order // 2)
    return _blocks([half, half], [half, -half])


def factors(width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two matrices of 1 and -1, of like sizes, whose Kronecker product is the transform."""
    order = next(order for order in _ORDERS if width % order == 0)
    rest = width // order
    gr.require(rest & rest - 1 == 0, f"GPTQModel has no Hadamard transform of {width} columns")
    moved = 1
    while (2 * moved * order) ** 2 <= width:
        moved *= 2
    return torch.kron(_matrix(order), _matrix(moved)), _matrix(rest // moved)
