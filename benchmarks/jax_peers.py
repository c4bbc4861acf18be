"""A plain JAX learner on envpool, and Rejax on its own environments, set to the same work.

The learner has no normalisers, no logging and no mask for the filler step, which flatters it.
"""

import itertools
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from contenders import Work, make_pools

Tree = Any  # nested arrays
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))


def network(sizes: list[int]) -> Tree:
    draw = np.random.default_rng(0).normal
    return [
        (jnp.asarray(draw(0, a**-0.5, (a, b))), jnp.zeros(b)) for a, b in itertools.pairwise(sizes)
    ]


def forward(weights: Tree, obs: jax.Array) -> list[jax.Array]:
    """The actor's outputs and the critic's."""
    activation: Any = jax.nn.elu if "log_std" in weights else jnp.tanh  # as in our two scripts
    outputs = []
    for *hidden, (matrix, bias) in (weights["actor"], weights["critic"]):
        x = obs
        for w, b in hidden:
            x = activation(x @ w + b)
        outputs.append(x @ matrix + bias)
    return outputs


def log_prob_and_entropy(weights: Tree, out: jax.Array, action: jax.Array) -> Tree:
    if "log_std" in weights:  # up to constants
        z = (action - out) * jnp.exp(-weights["log_std"])
        return -(z**2 / 2 + weights["log_std"]).sum(1), weights["log_std"].sum()
    logs = jax.nn.log_softmax(out)
    return jnp.take_along_axis(logs, action[:, None], 1)[:, 0], -(logs * jnp.exp(logs)).sum(1)


@jax.jit
def act(weights: Tree, obs: jax.Array, key: jax.Array) -> Tree:
    key, noise = jax.random.split(key)
    out, value = forward(weights, obs)
    if "log_std" in weights:
        action = out + jnp.exp(weights["log_std"]) * jax.random.normal(noise, out.shape)
    else:
        action = jax.random.categorical(noise, out)
    return key, (action, log_prob_and_entropy(weights, out, action)[0], value[:, 0])


def loss(weights: Tree, batch: Tree) -> jax.Array:
    obs, action, old_log_prob, advantage, target = batch
    out, value = forward(weights, obs)
    log_prob, entropy = log_prob_and_entropy(weights, out, action)
    ratio = jnp.exp(log_prob - old_log_prob)
    objective = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    return jnp.mean((value[:, 0] - target) ** 2 / 4 - objective - entropy / 100)


@jax.jit
def update(state: Tree, rollout: Tree, last_obs: jax.Array, minibatches: jax.Array) -> Tree:
    """Advantages, and every gradient step of every epoch, as two scans."""
    obs, action, log_prob, value, reward, going = rollout
    following = jnp.concatenate([value[1:], forward(state[0], last_obs)[1].T])
    delta = reward + 0.99 * going * following - value

    def backward(later: jax.Array, row: Tree) -> Tree:
        return (row[0] + 0.99 * 0.95 * row[1] * later,) * 2

    _, advantage = jax.lax.scan(backward, jnp.zeros(len(last_obs)), (delta, going), reverse=True)
    scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    table = [jax.lax.collapse(x, 0, 2) for x in (obs, action, log_prob, scaled, advantage + value)]

    def descend(state: Tree, rows: jax.Array) -> Tree:
        weights, moments = state
        change, moments = ADAM.update(jax.grad(loss)(weights, [x[rows] for x in table]), moments)
        return (optax.apply_updates(weights, change), moments), None

    return jax.lax.scan(descend, state, minibatches)[0]


def learner(work: Work, pools: int, threads: int) -> list[float]:
    """Train, and return the time at which each iteration ended."""
    made = make_pools(work.env_id, work.num_envs, pools, threads)
    space = made[0].action_space
    obs = np.concatenate([pool.reset()[0] for pool in made], dtype=np.float32)
    outputs = space.shape[0] if space.shape else int(space.n)
    sizes = [obs.shape[1], *work.hidden_sizes]
    weights = {"actor": network([*sizes, outputs]), "critic": network([*sizes, 1])}
    weights |= {"log_std": jnp.zeros(outputs)} if space.shape else {}
    state = weights, ADAM.init(weights)
    key = jax.random.key(0)
    shuffle = partial(np.random.default_rng(0).permutation, work.batch)
    ends = []
    for _ in range(work.iterations):
        steps = []
        for _ in range(work.num_steps):
            key, chosen = act(state[0], obs, key)
            action, log_prob, value = map(np.asarray, chosen)
            sent = np.clip(action, space.low, space.high) if space.shape else action
            for pool, share in zip(made, np.array_split(sent, pools), strict=True):
                pool.send(share)
            outcomes = zip(*[pool.recv()[:4] for pool in made], strict=True)
            following, reward, terminated, truncated = map(np.concatenate, outcomes)
            steps.append((obs, action, log_prob, value, reward, ~(terminated | truncated)))
            obs = following.astype(np.float32, copy=False)
        rollout = [np.stack(column) for column in zip(*steps, strict=True)]
        order = np.concatenate([shuffle() for _ in range(work.update_epochs)])
        minibatches = order.reshape(work.update_epochs * work.num_minibatches, -1)
        state = jax.block_until_ready(update(state, rollout, obs, minibatches))
        ends.append(time.time())
    return ends


def rejax(work: Work) -> list[float]:
    """Rejax compiles gymnax's version of the task into its loop, and uses no envpool."""
    from rejax import PPO

    activation = "elu" if work.env_id == "Pendulum-v1" else "tanh"
    algorithm = PPO.create(
        env=work.env_id,
        num_envs=work.num_envs,
        num_steps=work.num_steps,
        num_minibatches=work.num_minibatches,
        num_epochs=work.update_epochs,
        agent_kwargs={"hidden_layer_sizes": work.hidden_sizes, "activation": activation},
    )
    state = algorithm.init_state(jax.random.PRNGKey(0))
    iterate = jax.jit(algorithm.train_iteration)
    ends = []
    for _ in range(work.iterations):
        state = jax.block_until_ready(iterate(state))
        ends.append(time.time())
    return ends
