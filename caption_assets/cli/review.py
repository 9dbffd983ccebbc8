"""The command that serves the page for looking at and correcting every image."""

from typing import Annotated

from typer import Option

import caption_assets
from caption_assets.cli import options
from caption_assets.cli.output import Reply, err


def review(
    project: options.ProjectFolder = None,
    port: Annotated[int, Option(metavar="N", min=1, max=65535)] = 3001,
    as_json: options.Json = False,
) -> Reply:
    """Look at and correct every image, in the browser."""
    from caption_assets.web import server

    url = f"http://{server.HOST}:{port}"
    # The port first, as reading the tables may take a while.
    with server.listen(port) as listener, caption_assets.CaptionProject(project).review() as opened:
        err(f"Open {url} to review the images. Each change is stored at once. Ctrl-C stops.")
        server.serve(opened, listener)
    return Reply({"url": url})
