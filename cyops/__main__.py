"""`python -m cyops script.py` runs a program with its recurrent layers on cyops."""

from ._process.command import main

if __name__ == "__main__":
    main()
