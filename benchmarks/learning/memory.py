"""MemoryChain with and without a GRU: python -m benchmarks.learning.memory

The first observations show a bit, and the sixth action must repeat it: +1 if so, else -1.
"""

import matplotlib.pyplot as plt

from benchmarks.learning import common
from jaxreplay.plot import learning_curves

if __name__ == "__main__":
    args = common.make_parser(__doc__).parse_args()
    figure, ax = plt.subplots(figsize=(6, 3.4), layout="constrained")
    for label, flags in {"recurrent": "", "feed-forward": "--recurrent 0"}.items():
        result = common.run_training(f"MemoryChain-bsuite --seeds 5 --eval-every 2000 {flags}")
        print(f"{label}: final returns {result.returns[:, -1].tolist()}; {result.seconds:.0f} s")
        learning_curves(result.steps, result.returns, label=label, ax=ax)
    ax.set_title("MemoryChain: mean and range of 5 seeds")
    common.save_figure(figure, args.plots, "memory")
