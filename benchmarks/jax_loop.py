"""JAX with each epoch compiled as one loop, for SLNN and MLP: `jax_loop.py WORK_FILE VARIANT`.

It trains the same first weights on the same rows with Adam, and neither validates, logs nor saves. Compiling is left
out of the time. speed.py tries each of VARIANTS on one core and on all, and keeps the quickest.
"""

import json
import os
import sys
import time

import numpy as np
import torch
from rivals import scaled, score

from trainkit.models.table import GATE_SPEED, RAMP_HEIGHT

VARIANTS = {
    "plain": "",
    "Eigen": "--xla_cpu_experimental_ynn_fusion_type=",  # in place of YNNPACK's products
    "one kernel": "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000",
}


def translated(model, jax):
    """The weights, with each matrix transposed, and the forward pass."""
    jnp, embedding = jax.numpy, getattr(model, "embedding", None)
    linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    weights = {
        "layers": [(jnp.array(each.weight.data.T.numpy()), jnp.array(each.bias.data.numpy())) for each in linears]
    }
    activation = jnp.tanh if type(model).__name__ == "SLNN" else jax.nn.relu
    if hasattr(embedding, "gate"):
        weights |= {name: jnp.array(getattr(embedding, name).data.numpy()) for name in ("gate", "mix")}

    def forward(weights, x):
        if "gate" in weights:
            count = embedding.numbers
            ramps = x[:, :count, None] * embedding.slope.numpy() + embedding.shift.numpy()
            mixed = jnp.einsum("nir,ifr->nif", ramps.clip(-RAMP_HEIGHT, RAMP_HEIGHT), weights["mix"])
            x = jnp.concatenate([mixed.reshape(len(x), -1), x[:, count:]], 1) * (weights["gate"] * GATE_SPEED)
        for weight, bias in weights["layers"][:-1]:
            x = activation(x @ weight + bias)
        return x @ weights["layers"][-1][0] + weights["layers"][-1][1]

    return weights, forward


def train(work):
    import jax

    jnp, tree, batch = jax.numpy, jax.tree.map, work["batch"]
    weights, forward = translated(work["model"], jax)
    x, y = jnp.array(scaled(work["raw"], work["scaling"]).flatten(1).numpy()), jnp.array(work["y"].numpy())

    def loss(weights, x, y):
        output = forward(weights, x)
        if y.ndim > 1:
            return ((output - y) ** 2).mean()
        return -(jax.nn.log_softmax(output) * jax.nn.one_hot(y, output.shape[1])).sum(1).mean()

    def epoch(state, x, y, order):
        def step(state, rows):
            weights, mean, square, count = state
            some = (each.at[rows].get(mode="promise_in_bounds") for each in (x, y))
            value, gradients = jax.value_and_grad(loss)(weights, *some)
            mean = tree(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
            square = tree(lambda v, g: 0.999 * v + 0.001 * g * g, square, gradients)
            root = jnp.sqrt(1 - 0.999 ** (count + 1))
            size = work["lr"] * root / (1 - 0.9 ** (count + 1))
            weights = tree(lambda w, m, v: w - size * m / (jnp.sqrt(v) + 1e-8 * root), weights, mean, square)
            return (weights, mean, square, count + 1), value

        return jax.lax.scan(step, state, order)

    def shuffled():
        """Without the short last batch, which would need a second program."""
        return random.permutation(len(y))[: len(y) // batch * batch].reshape(-1, batch).astype(np.int32)

    random = np.random.default_rng(0)
    state = weights, tree(jnp.zeros_like, weights), tree(jnp.zeros_like, weights), jnp.zeros(())
    compiled = jax.jit(epoch, donate_argnums=0).lower(state, x, y, shuffled()).compile()
    jax.block_until_ready(compiled(tree(jnp.copy, state), x, y, shuffled()))
    start = time.perf_counter()
    for _ in range(work["epochs"]):
        state, losses = compiled(state, x, y, shuffled())
    losses.block_until_ready()
    rate = len(y) // batch * batch * work["epochs"] / (time.perf_counter() - start)
    return rate, lambda x: torch.tensor(np.array(forward(state[0], x.flatten(1).numpy())))


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = VARIANTS[sys.argv[2]]
    if os.environ.get("OMP_NUM_THREADS") == "1" and hasattr(os, "sched_setaffinity"):  # XLA sizes its pool by this
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    work = torch.load(sys.argv[1], weights_only=False)
    rate, model = train(work)
    print("\n" + json.dumps({"rate": rate, "score": score(work, model)}))
