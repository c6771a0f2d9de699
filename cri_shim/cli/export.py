"""`cri-shim export`."""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from cri_shim.api import admin_pb2 as admin
from cri_shim.api import export_pb2 as export_api
from cri_shim.api.export_pb2_grpc import ExportStub
from cri_shim.cli.connection import connect_to_daemon, parse_rpc_text, socket_option
from cri_shim.cli.output import convert_to_dict, json_option, show_progress

_CHANGED_DIGESTS_NOTICE = (
    "The digests of {} changed, because the node has only its unpacked layers. "
    "To export the original ones, set pull.keep_blobs and pull the image again."
)


@click.command("export")
@socket_option
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(dir_okay=False, readable=False, allow_dash=True),
    help="The archive to write, or - for standard output.",
)
@click.option(
    "--handler",
    default="",
    type=parse_rpc_text,
    metavar="NAME",
    help="The runtime handler whose platform to export.",
)
@json_option
@click.argument("images", nargs=-1, required=True, type=parse_rpc_text)
def command(
    socket: Path, output: str, handler: str, as_json: bool, images: tuple[str, ...]
) -> None:
    """Write images, by name or id, to an OCI archive.

    The archive has each image's names. It has the original digests only if the image was pulled
    or imported with pull.keep_blobs.
    """
    if os.path.basename(output) in ("", ".", ".."):
        raise click.UsageError(f"--output is {output!r}; expected the path of a file")
    is_stdout = _is_standard_output(output)
    if is_stdout and sys.stdout.isatty():
        raise click.UsageError(f"--output {output} is a terminal; expected a file or a pipe")
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(signal_number, signal.default_int_handler)  # removes the temporary file
    request = export_api.ExportImagesRequest(images=images, handler=handler)
    try:
        with (
            _open_output("-" if is_stdout else output) as file,
            connect_to_daemon(socket) as channel,
        ):
            responses = ExportStub(channel).ExportImages(request)  # type: ignore[no-untyped-call]
            exported = _write_archive(responses, file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise click.ClickException(f"cannot write --output {output}: {error.strerror}") from error
    _print_images(exported, as_json=as_json, to_stderr=is_stdout)


def _is_standard_output(output: str) -> bool:
    return output in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


@contextmanager
def _open_output(output: str) -> Iterator[IO[bytes]]:
    """Yield a seekable temporary file, which becomes `output` only if no exception is raised."""
    if output == "-" or (os.path.exists(output) and not os.path.isfile(output)):
        with tempfile.TemporaryFile(dir="/var/tmp") as spool:  # /tmp is often in memory.
            yield spool
            spool.seek(0)
            with click.open_file(output, "wb") as stream:
                shutil.copyfileobj(spool, stream)
                stream.flush()
        return
    path = Path(output).resolve()
    fd, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=".cri-shim-export-")
    try:
        with open(fd, "wb") as file:
            yield file
            file.flush()
            os.fsync(fd)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _write_archive(
    responses: Iterable[export_api.ExportImagesResponse], file: IO[bytes]
) -> list[export_api.ExportedImage]:
    images: list[export_api.ExportedImage] = []
    written_bytes = 0
    with show_progress() as report_progress:
        for response in responses:
            images += response.images
            if data := response.data:
                file.seek(response.offset)
                written_bytes += file.write(data)
                total = response.estimated_bytes
                report_progress(
                    admin.Progress(step="Exporting", completed=written_bytes, total=total)
                )
    return images


def _print_images(
    images: Sequence[export_api.ExportedImage], *, as_json: bool, to_stderr: bool
) -> None:
    if as_json:
        click.echo(json.dumps({"images": list(map(convert_to_dict, images))}), err=to_stderr)
        return
    for image in images:
        click.echo(f"{image.id} {' '.join(image.names) or '(no name)'}", err=to_stderr)
        if image.digests_changed:
            name = next((name for name in image.names if "@" not in name), image.original_id)
            click.echo(_CHANGED_DIGESTS_NOTICE.format(name), err=True)
