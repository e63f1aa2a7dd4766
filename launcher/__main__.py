"""`python -m launcher` is the `launch` command."""

from launcher.cli.main import main

raise SystemExit(main())
