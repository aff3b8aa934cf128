"""`python -m knowstream`, which is also how launchers start it: `torchrun -m knowstream`."""

from knowstream.tools.command import main

if __name__ == "__main__":
    main(prog_name="knowstream")
