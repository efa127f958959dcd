"""Fits a linear model with NumPy alone. Stop it at any time, and run it again to go on."""

import argparse
import hashlib

import numpy as np

import stepkeep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/numpy")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    np.random.seed(0)
    truth = np.random.randn(16)
    weights, velocity = np.zeros(16), np.zeros(16)

    with stepkeep.Checkpointer(
        arguments.dir, every_steps=100, keep_last=2, signals=["SIGINT", "SIGTERM"]
    ) as checkpoints:
        checkpoints.track(model={"weights": weights}, optimizer={"velocity": velocity})
        step = checkpoints.on_train_begin().step
        while step < arguments.steps:
            inputs = np.random.randn(32, 16)
            targets = inputs @ truth + np.random.randn(32)
            velocity *= 0.9
            velocity += inputs.T @ (inputs @ weights - targets) / len(inputs)
            weights -= 0.01 * velocity
            step += 1
            if checkpoints.on_step_end(step).stop:
                break
    print("step", step, "weights", hashlib.sha256(weights.tobytes()).hexdigest())


if __name__ == "__main__":
    main()
