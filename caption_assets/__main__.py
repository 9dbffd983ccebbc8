"""`python -m caption_assets` is the `caption-assets` command."""

from caption_assets.cli.app import main

main()
