"""`python -m tenferro_jax`: reports on the installation, and checks that it works."""

import argparse
import sys

from tenferro_jax import __version__
from tenferro_jax._diagnosis import findings


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m tenferro_jax",
        description="Prints versions, devices, libraries and the kernel cache, and runs a "
        "self-check. The exit status is 1 if something needs fixing.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.parse_args(argv)
    problems = 0
    for topic, finding in findings():
        print(f"{topic:14}{'PROBLEM: ' * finding.is_problem}{finding.text}", flush=True)
        problems += finding.is_problem
    print(f"\n{problems} to fix." if problems else "\nAll is well.")
    return min(problems, 1)


if __name__ == "__main__":
    sys.exit(main())
