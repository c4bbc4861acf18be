"""Fixed players to measure an agent against. Each gives a score to every move of a batch of games.

A board is (rows, columns, 2): the stones of the player who is to move, then those of the other.
"""

from functools import cache
from itertools import product
from typing import Literal

import numpy as np

Opponent = Literal["random", "lookahead", "perfect"]

# The opponents that can play each game. All other games have only "random".
KNOWN: dict[str, list[Opponent]] = {
    "TicTacToe-v1": ["random", "lookahead", "perfect"],
    "ConnectFour-v1": ["random", "lookahead"],
}


def choose(opponent: str, obs: dict[str, np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """For each game, one of the legal moves that this opponent scores highest, drawn evenly."""
    legal = obs["action_mask"]
    scores = rng.random(legal.shape)  # below 1, so it only breaks ties
    if opponent == "lookahead":
        scores += lookahead(obs["observation"])
    if opponent == "perfect":
        scores += perfect(obs["observation"])
    return np.where(legal, scores, -np.inf).argmax(1)


def lookahead(boards: np.ndarray) -> np.ndarray:
    """2 for a move that wins at once, or else 1 for a move that blocks the other's win."""
    games, rows, columns, _ = boards.shape
    if columns == 3:  # TicTacToe: a move is a cell
        lines = lines_of(rows, columns, 3)
        cells = np.tile(np.arange(9), (games, 1))
    else:  # Connect Four: a move is a column, and the stone falls to its lowest free cell
        lines = lines_of(rows, columns, 4)
        heights = boards.sum((1, 3))
        cells = (rows - 1 - heights).clip(min=0) * columns + np.arange(columns)
    stones = boards.reshape(games, -1, 2)
    lacks_one = stones[:, lines].sum(2) == lines.shape[1] - 1  # (games, lines, players)
    on_line = (cells[:, :, None, None] == lines).any(3)  # (games, moves, lines)
    completes = on_line @ lacks_one  # (games, moves, players)
    return np.where(completes[:, :, 0], 2, completes[:, :, 1])


def perfect(boards: np.ndarray) -> np.ndarray:
    """TicTacToe by exact search: 1 for a move that forces a win, 0 for a draw, −1 for a loss."""
    scores = np.zeros((len(boards), 9))
    for game, board in enumerate(boards):
        mine = frozenset(np.flatnonzero(board[:, :, 0]).tolist())
        theirs = frozenset(np.flatnonzero(board[:, :, 1]).tolist())
        for cell in set(range(9)) - mine - theirs:
            scores[game, cell] = -outcome(theirs, mine | {cell})
    return scores


@cache
def outcome(mine: frozenset[int], theirs: frozenset[int]) -> int:
    """How TicTacToe ends for the player who is to move, if both play their best."""
    if any(theirs.issuperset(line) for line in lines_of(3, 3, 3).tolist()):
        return -1
    free = set(range(9)) - mine - theirs
    return max((-outcome(theirs, mine | {cell}) for cell in free), default=0)


@cache
def lines_of(rows: int, columns: int, length: int) -> np.ndarray:
    """The cells of every straight line of this length. Cells are numbered row by row."""
    lines = []
    directions = [(0, 1), (1, 0), (1, 1), (1, -1)]
    for row, column, (down, right) in product(range(rows), range(columns), directions):
        cells = [(row + i * down, column + i * right) for i in range(length)]
        if all(0 <= y < rows and 0 <= x < columns for y, x in cells):
            lines.append([y * columns + x for y, x in cells])
    return np.array(lines)
