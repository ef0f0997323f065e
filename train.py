"""Train from a recipe: accelerate launch train.py --config FILE [--key value ...]"""

import sys

from gd2po_trl.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
