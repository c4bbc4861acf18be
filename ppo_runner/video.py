"""Recording an episode."""

import io
from contextlib import closing
from typing import Any

import torch
from PIL import Image

from ppo_runner.extension import Info


@torch.no_grad()
def record(runner: Any, checkpoint: Info, args: Any, make_envs: Any, steps: int = 1000) -> bytes:
    """A GIF of every other step of one episode. Your own `make_envs` chooses its render mode."""
    script = runner.script
    agent = runner.restore_agent(checkpoint).eval()
    build = make_envs or runner.builder(args, render_mode="rgb_array")
    fix = 'give it render_mode="rgb_array", or drop --capture-video'
    frames = []
    with (
        script.seeded(args.seed, script.EVALUATION) as seed,
        closing(runner.open_envs(build, 1, seed, agent.task)) as envs,
    ):
        for step in range(steps):
            envs.send(agent.act(envs.obs, sample=False))
            envs.recv()
            if step % 2 == 0:
                with script.explained("the environment does not render", fix):
                    frames.append(Image.fromarray(envs.env.render()[0]))
            if envs.ended[0]:
                break
    video = io.BytesIO()
    frames[0].save(video, "GIF", save_all=True, append_images=frames[1:], duration=40, loop=0)
    return video.getvalue()
