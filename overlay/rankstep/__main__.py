import sys

from rankstep.cli.main import main

sys.exit(main())
