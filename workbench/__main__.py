"""The start of the `workbench` command."""

import sys

from workbench.device.system.errors import interruptible


def main() -> None:
    try:
        with interruptible():  # importing takes long enough for a Ctrl-C
            from workbench import cli
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    cli.main(prog_name="workbench")


if __name__ == "__main__":
    main()
