"""Strong and weak scaling of training over the local devices.

python tools/benchmark_scaling.py [--cpu-devices 4] [--data STORE] [--plot scaling.png]
"""

import argparse
import tempfile
from pathlib import Path

import jax

import sldisent

LINK_BANDWIDTHS = {
    "10 Gbit/s": 1.25e9,
    "100 GB/s": 1e11,
}  # Ethernet, and an accelerator's interconnect.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="shallow")
    parser.add_argument("--data", type=Path, help="a store (default: synthetic signers)")
    parser.add_argument("--cpu-devices", type=int, default=2, help="without an accelerator")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("scaling.png"))
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", arguments.cpu_devices)

    with tempfile.TemporaryDirectory() as directory:
        data = arguments.data
        if not data:
            manifest = sldisent.synthetic_corpus(Path(directory, "corpus"), signers=8, takes=1)
            data = sldisent.prepare(manifest, Path(directory, "data")).path
        scaling = sldisent.measure_scaling(arguments.config, data, steps=arguments.steps)
    print(scaling.markdown())
    for link, bandwidth in LINK_BANDWIDTHS.items():
        efficiencies = (f"{scaling.projected_efficiency(n, bandwidth):.1%} on {n}" for n in (8, 64))
        print(f"Projected weak efficiency at {link}: {', '.join(efficiencies)} devices")
    scaling.plot().savefig(arguments.plot, dpi=120)


if __name__ == "__main__":
    main()
