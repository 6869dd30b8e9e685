"""`python -m shrinkship.cli`."""

from shrinkship.cli import main

if __name__ == "__main__":
    main(prog_name="shrinkship")
