"""Run bayesq and its peers in turn, each in a fresh process, and print the ratios."""

import argparse
import json
import subprocess
import sys

import numpy as np

from tests.benchmarks.workload import Workload


def _compare_with_hsgp(name, target):
    side = f"samplers.{name}"
    return Workload(side, f"{side}_peer", "PyMC HSGP", target, 0.02, rival=f"{side}_rival")


def _compare_with_r(name, peer_name, target):
    return Workload(f"regression.{name}", f"regression_peers.{name}", peer_name, target)


def _compare_with_bambi(name):
    ours, peer = f"regression.{name}", f"regression_peers.{name}"
    packages = "bambi,nutpie,pymc<6.4"  # Bambi 0.21's hsgp fails with PyMC 6.5
    # The slack is for the different smoothers: the two forms of the peer differ by 0.13.
    return Workload(ours, peer, "Bambi", 20, 0.1, packages, f"{peer}_spline")


WORKLOADS = {
    "templates": Workload(
        "closed_forms.templates", "closed_forms.templates_peer", "PyMC SMC", 100, 0.05
    ),
    "curve": Workload("closed_forms.curve", "closed_forms.curve_peer", "scikit-learn", 4),
    "curve-floor": Workload("closed_forms.curve", "closed_forms.normals", "NumPy's normals", 0.25),
    "unknowns": _compare_with_hsgp("unknowns", 25),
    "counts": _compare_with_hsgp("counts", 15),
    "coal": _compare_with_hsgp("coal", 10),
    "embedded": Workload("embedded.field", "embedded.hsgp", "PyMC HSGP", 1, 0.02),
    "embedded-known": Workload("embedded.known_field", "embedded.known_hsgp", "PyMC HSGP", 1, 0.02),
    "hierarchical": Workload(
        "hierarchical.hierarchical",
        "hierarchical.hierarchical_peer",
        "nutpie",
        2,
        rival="hierarchical.hierarchical_rival",
    ),
    "image": Workload("closed_forms.image", "image_peer.image_peer", "CUQIpy", 20, 0.005, "cuqipy"),
    "additive": _compare_with_r("additive", "mgcv bam", 2),
    "additive-200k": _compare_with_r("large_additive", "mgcv bam", 2),
    "sleep": _compare_with_r("sleep", "lme4", 0),  # for its accuracy check
    "table": _compare_with_bambi("table"),
    "table-counts": _compare_with_bambi("count_table"),
    "monotone": Workload("monotone.monotone", "monotone.monotone_peer", "PyMC, increments", 5),
    "modes": Workload("closed_forms.modes", "closed_forms.modes_peer", "pm.find_MAP", 50, 0.01),
    "study": Workload("closed_forms.study", "closed_forms.study_peer", "PyMC SMC", 200),
    **{
        name.replace("_", "-"): Workload(
            f"latent_gaussian.{name}", f"latent_gaussian.{name}_peer", "TMB", 2
        )
        for name in ("areal", "large_areal", "field", "large_field", "series")
    },
    **{
        f"{name}-sample": Workload(
            f"latent_gaussian.{name}_sample", f"latent_gaussian.{name}_peer", "TMB", 0.1
        )
        for name in ("areal", "field", "series")
    },
    "kernel": Workload(
        "latent_gaussian.kernel", "latent_gaussian.kernel_peer", "scikit-learn", 1, 1e-3
    ),
    "study-cores": Workload(
        "closed_forms.study_on_two_cores", "closed_forms.study", "one core", 1.7
    ),
}
_ROW = "{:<12}{:>4}  {:<17}{:>11}{:>11}{:>9}{:>8}{:>16}  {}"
_HEADERS = [
    "workload",
    "set",
    "peer",
    "ours /s",
    "peer /s",
    "ratio",
    "target",
    "first (s)",
    "check",
]


def time_side(side, data_set, seeds, packages=None):
    """The first call in a fresh process, then one call for each seed."""
    isolated = ["uv", "run", "--isolated", "--no-project", "--with", packages, "python"]
    command = [*(isolated if packages else [sys.executable]), "-m", "tests.benchmarks.side"]
    process = subprocess.run(
        [*command, side, str(data_set), str(seeds)], capture_output=True, text=True
    )
    if process.returncode:
        raise SystemExit(f"{side} failed:\n{process.stderr[-3000:]}")
    first, *later = json.loads(process.stdout.splitlines()[-1])
    return first, sorted(later, key=compute_rate)


def compute_rate(call):
    return call["work"] / call["seconds"]


def check_agreement(workload, ours, peer):
    """Whether the answers agree; a ratio counts only if they do."""
    if "estimates" not in peer:
        return "-"
    differences = np.abs(np.subtract(ours["estimates"], peer["estimates"]))
    tolerances = 4 * np.hypot(ours["errors"], peer["errors"]) + workload.tolerance
    diverged = f" (peer: {peer['divergences']} divergences)" if peer.get("divergences") else ""
    return (
        "agree" if (differences <= tolerances).all() else f"DIFFER by {differences.max():.2g}"
    ) + diverged


def compare_workload(name, data_set, seeds):
    """Print the row of one data set, and return its ratio; NaN if the answers differ."""
    workload = WORKLOADS[name]
    our_first, ours = time_side(workload.ours, data_set, seeds)
    forms = filter(None, (workload.peer, workload.rival))
    firsts, peers = zip(
        *(time_side(f, data_set, seeds, workload.peer_packages) for f in forms), strict=True
    )
    median, best = ours[(len(ours) - 1) // 2], max((calls[-1] for calls in peers), key=compute_rate)
    rates = compute_rate(median), compute_rate(best), compute_rate(median) / compute_rate(best)
    seconds = f"{our_first['seconds']:.2f} / {min(first['seconds'] for first in firsts):.2f}"
    row = name, data_set, workload.peer_name, *(f"{x:.4g}" for x in rates), workload.target, seconds
    agreement = check_agreement(workload, median, best)
    print(_ROW.format(*row, agreement), flush=True)
    return np.nan if agreement.startswith("DIFFER") else rates[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*WORKLOADS, "scale"], help="by default all")
    parser.add_argument("--data-sets", type=int, default=1)
    parser.add_argument(
        "--seeds", type=int, default=3, help="the peer gets its best, we our median"
    )
    options = parser.parse_args()
    names = options.names or [*WORKLOADS, "scale"]
    failed_names = []
    print(_ROW.format(*_HEADERS))
    for name in (name for name in names if name in WORKLOADS):
        ratios = [
            compare_workload(name, data_set, options.seeds) for data_set in range(options.data_sets)
        ]
        if np.isnan(ratios).any():
            failed_names.append(name)
        elif len(ratios) > 1:
            print(f"{name}: median ratio {np.median(ratios):.4g}, worst {min(ratios):.4g}")
    if "scale" in names:
        subprocess.run([sys.executable, "-m", "tests.benchmarks.scale"], check=True)
    if failed_names:
        raise SystemExit(f"The accuracy check failed for {', '.join(failed_names)}.")


if __name__ == "__main__":
    main()
