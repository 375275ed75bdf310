"""`python -m rankwatch`."""

from rankwatch.cli.main import main

main()
