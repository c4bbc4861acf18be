"""Draw objective.png, in the working folder, from the script's own `objective`."""

import torch
from matplotlib.figure import Figure

from ppo_discrete import Args, objective

LINES = [(Args(algorithm="importance_sampling"), "--", "#e07b00"), (Args(), "-", "#1f6fd0")]

figure = Figure(figsize=(8, 2.8), layout="constrained")
ratio = torch.linspace(0.4, 1.6, 121)
for axes, advantage in zip(figure.subplots(1, 2), [1.0, -1.0], strict=True):
    for args, style, colour in LINES:
        value = objective(ratio.log(), ratio, torch.tensor(advantage), args)
        axes.plot(ratio, value, style, color=colour, label=args.algorithm)
    axes.set(title=f"A = {advantage:+.0f}", xlabel="ratio ω", ylabel="objective")
    axes.set_xticks([0.8, 1, 1.2], ["1 − ε", "1", "1 + ε"])
    axes.legend()
figure.savefig("objective.png", dpi=100)
