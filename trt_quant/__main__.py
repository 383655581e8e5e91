"""``python -m trt_quant``."""

import sys

from trt_quant.cli import main

sys.exit(main())
