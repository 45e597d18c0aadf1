"""Per-session file uploads. Gradio's built-in uploads are written to a cache that all sessions can read."""

from collections.abc import AsyncIterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import anyio
import av

from ..components.ops.image_formats import IMAGE_SUFFIXES

MAX_UPLOAD_BYTES = 2 * 1024**3
TOO_LARGE_MESSAGE = f"The upload exceeds {MAX_UPLOAD_BYTES / 1024**3:g} GB. Use the command line for larger inputs."
PLAYLIST_FORMATS = {"concat", "dash", "hls", "imf"}  # FFmpeg would open the server files that they reference


@dataclass
class Upload:
    """A set of files selected together. They are received sequentially into `directory`, under their base names."""

    directory: Path
    byte_count: int = 0

    async def receive_file(self, name: str, content: AsyncIterable[bytes]) -> None:
        self.directory.mkdir(exist_ok=True)
        path = self.directory / PureWindowsPath(name).name  # splits on both / and \
        async with await anyio.open_file(path, "xb") as file:
            async for chunk in content:
                self.byte_count += len(chunk)
                if self.byte_count > MAX_UPLOAD_BYTES:
                    raise ValueError(TOO_LARGE_MESSAGE)
                await file.write(chunk)

    def get_video_path(self) -> Path:
        """Return the file if there is exactly one, and otherwise `directory` as an image sequence."""
        path, *other_paths = self.directory.iterdir()
        if other_paths:
            return self.get_image_directory("Upload one video file or a sequence of images.")
        allowed_formats = ",".join(av.formats_available - PLAYLIST_FORMATS)
        with suppress(av.FFmpegError):  # `open_video` reports all other errors
            try:
                av.open(str(path), options={"format_whitelist": allowed_formats}).close()
            except av.ArgumentError:
                raise ValueError(f"{path}: playlists are not supported; upload the video file") from None
        return path

    def get_image_directory(self, error_message: str) -> Path:
        if not any(path.suffix.lower() in IMAGE_SUFFIXES for path in self.directory.iterdir()):
            raise ValueError(error_message)
        return self.directory
