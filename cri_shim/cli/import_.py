"""`cri-shim import`."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.cli.connection import connect_to_daemon, parse_rpc_text, socket_option
from cri_shim.cli.output import convert_to_dict, json_option, show_progress


@click.command("import")
@socket_option
@click.option(
    "--name",
    default="",
    type=parse_rpc_text,
    metavar="NAME",
    help="A name for an image that the archive leaves without one.",
)
@click.option(
    "--handler",
    default="",
    type=parse_rpc_text,
    metavar="NAME",
    help="The runtime handler whose platform to import for.",
)
@click.option("--pin", is_flag=True, help="Keep kubelet from collecting the images.")
@json_option
@click.argument("archives", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True))
def command(
    socket: Path, name: str, handler: str, pin: bool, as_json: bool, archives: tuple[str, ...]
) -> None:
    """Load images from OCI or `docker save` archives.

    An archive may be compressed with gzip or zstd, be an OCI layout directory, or be - for standard
    input.
    """
    images: list[admin.ImportedImage] = []
    with connect_to_daemon(socket) as channel:
        for archive in archives:
            with show_progress() as update_progress:
                update_progress(admin.Progress(step=f"Importing {click.format_filename(archive)}"))
                with _open_as_path(archive) as path:
                    request = admin.ImportImagesRequest(
                        path=path, name=name, handler=handler, pinned=pin
                    )
                    reply = AdminStub(channel).ImportImages(request)  # type: ignore[no-untyped-call]
            images += reply.images
            for image in () if as_json else reply.images:
                click.echo(
                    f"{image.id} {' '.join(image.names) or '(no name: give one with --name)'}"
                )
    if as_json:
        click.echo(json.dumps({"images": list(map(convert_to_dict, images))}))


@contextmanager
def _open_as_path(archive: str) -> Iterator[str]:
    """Yield a path to `archive` that the daemon can open. A pipe is copied to a temporary file."""
    path = Path(archive)
    if archive != "-" and (path.is_file() or path.is_dir()):
        try:
            resolved_path = parse_rpc_text(str(path.resolve()))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="ARCHIVES") from None
        yield resolved_path
        return
    # /tmp is often in memory, or private to the daemon's unit.
    with (
        click.open_file(archive, "rb") as stream,
        tempfile.NamedTemporaryFile(dir="/var/tmp", prefix="cri-shim-import-") as copy,
    ):
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name
