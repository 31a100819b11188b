"""Stock Hydra multirun over stock Lightning: `stock_multirun.py -m +lr=0.1,0.2`."""

from pathlib import Path

import hydra
import rivals
import torch

WORK = Path("work.pt").absolute()


@hydra.main(version_base="1.3")
def main(config) -> None:
    work = torch.load(WORK, weights_only=False) | {"lr": config.lr}
    print(rivals.score(work, rivals.lightning(work)[1]))


if __name__ == "__main__":
    main()
