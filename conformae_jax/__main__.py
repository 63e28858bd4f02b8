"""`python -m conformae_jax` is the `conformae` command."""

import sys

from conformae_jax.cli.main import main

sys.exit(main())
