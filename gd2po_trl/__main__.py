import sys

from gd2po_trl.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
