"""Play Connect Four or TicTacToe in a terminal, against an agent that self_play.py trained.

python docs/examples/play_against.py runs/four
"""

import argparse
import sys

import numpy as np
from self_play import Args, SelfPlay

import ppo_runner.discrete as ppo

MOVES = {"ConnectFour-v1": "column", "TicTacToe-v1": "cell"}  # what a move is in each game


def play(run_dir: str, your_turn: bool) -> None:
    args, _ = ppo.recall(Args(evaluate=run_dir))
    if args.env_id not in MOVES:
        raise ppo.RunError(f"{run_dir} plays {args.env_id}: name a run of {' or '.join(MOVES)}")
    agent = ppo.load_agent(run_dir)
    game = SelfPlay(args, num_envs=1, seed=0)
    obs, _ = game.reset()
    noun = MOVES[args.env_id]
    marks = np.zeros(obs["observation"].shape[1:3], str)
    print("You are X, and the agent is O.")
    while True:
        if your_turn:
            show(marks, noun)
            move = ask(noun, obs["action_mask"][0])
        else:
            move = int(agent(obs))
            print(f"The agent takes {noun} {move + 1}.")
        obs, reward, terminated, _, _ = game.step(np.array([move]))
        new_stone = obs["observation"][0].any(2) & (marks == "")
        marks[new_stone] = "X" if your_turn else "O"
        if terminated[0]:
            break
        your_turn = not your_turn
    show(marks, noun)
    if reward[0] == 0:
        print("It is a draw.")
    else:  # only the last move can have won
        print("You win." if your_turn else "The agent wins.")


def show(marks: np.ndarray, noun: str) -> None:
    """Print the board, with the numbers of the free cells or of the columns."""
    numbers = np.arange(1, marks.size + 1).reshape(marks.shape).astype(str)
    board = np.where(marks != "", marks, numbers if noun == "cell" else ".")
    print()
    for row in board:
        print(*row)
    if noun == "column":
        print(*numbers[0])


def ask(noun: str, legal: np.ndarray) -> int:
    """Ask until the answer is a legal move. People count from 1, and the game from 0."""
    free = [str(move + 1) for move in np.flatnonzero(legal)]
    while (answer := input(f"Your {noun}: ").strip()) not in free:
        print(f"{answer!r} is not a free {noun}: type one of {' '.join(free)}, or Ctrl-C to leave")
    return int(answer) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run_dir", help="the run's folder, or its best/")
    parser.add_argument("--second", action="store_true", help="let the agent begin")
    options = parser.parse_args()
    try:
        play(options.run_dir, your_turn=not options.second)
    except ppo.RunError as error:
        sys.exit(f"error: {error}")
    except EOFError:
        sys.exit("error: the input ended before the game did")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
