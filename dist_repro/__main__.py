"""`python -m dist_repro`, which is `dist-repro`."""

from dist_repro.cli.app import main

if __name__ == "__main__":
    main()
