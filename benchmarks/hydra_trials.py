"""Eight local trials of a Hydra app, beside hydra-submitit-launcher's local mode."""

import sys
from pathlib import Path

from measure import Row, medians, seconds

APP = """
import hydra
import torch

@hydra.main(version_base=None)
def main(cfg):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loss = model(torch.full((256, 8), float(cfg.n))).sum()
    loss.backward()
    optimizer.step()
    return loss.item()

main()
"""


def hydra_trials() -> list[Row]:
    """submitit starts all trials at once, so ours may too."""
    Path("app.py").write_text(APP)

    def took(*words: str) -> float:
        return seconds(sys.executable, "app.py", "--multirun", "+n=range(8)", *words)

    ours, theirs = medians(
        lambda: took("hydra/launcher=launch", "hydra.launcher.backend.max_parallel=8"),
        lambda: took("hydra/launcher=submitit_local"),
    )
    peer, ratio = f"hydra-submitit-launcher {theirs:.2f} s", f"{ours / theirs:.2f}x the time"
    return [Row("Eight local Hydra trials of a torch app", f"{ours:.2f} s", peer, ratio)]
