import sys

from gatequant.cli import main

sys.exit(main())
