"""For an installed copy: `plaintune dpo ...` and `torchrun -m plaintune dpo ...` run a script."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    here = Path(__file__).parent
    scripts = {path.stem.removeprefix("train_"): path for path in sorted(here.glob("[!_]*.py"))}
    if len(sys.argv) < 2 or sys.argv[1] not in scripts:
        print(f"usage: plaintune {{{','.join(scripts)}}} [--help] [options]")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    sys.path.insert(0, str(here))  # the scripts import `lib`, as they do in a clone
    runpy.run_path(str(scripts[sys.argv.pop(1)]), run_name="__main__")


if __name__ == "__main__":
    main()
