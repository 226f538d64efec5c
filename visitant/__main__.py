"""``python -m visitant``."""

from visitant.cli import main

if __name__ == "__main__":
    main()
