"""Pictures as the data URLs that servers take."""

import asyncio
import base64
import io
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from PIL.Image import Image

THREADS = 4


class PictureUrls:
    """Encodes a picture once and off the event loop, and keeps its URL for as long as the picture lives."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(THREADS, thread_name_prefix="png")
        self.urls: dict[int, Future[str]] = {}  # by `id`, since a picture cannot be hashed

    async def of(self, pictures: Sequence[Image]) -> list[str]:
        urls = [self._start(picture) for picture in pictures]
        for url in urls:
            if not url.done():
                await asyncio.shield(asyncio.wrap_future(url))  # other requests wait for it too
        return [url.result() for url in urls]

    def _start(self, picture: Image) -> Future[str]:
        key = id(picture)
        if key not in self.urls:
            self.urls[key] = self.threads.submit(_data_url, picture)
            weakref.finalize(picture, self.urls.pop, key)
        return self.urls[key]

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)


def _data_url(picture: Image) -> str:
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
