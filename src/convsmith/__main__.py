import sys

from convsmith.cli import main

sys.exit(main())
