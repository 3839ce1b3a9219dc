"""A row's images: where they are, and how they look to a person."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import httpx
import numpy
from PIL import ExifTags, Image, ImageOps

from archspan.config.schema import DataConfig
from archspan.errors import UserError, some

Reference = bytes | Path  # an encoded image, or its file

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_DOWNLOAD_BYTES = 64 << 20
IN_ROW = "in the row"  # how errors name an image that has no file
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def reference(value: object, folder: Path, config: DataConfig) -> Reference:
    """Any of the ways in which a row can give an image. Nothing is decoded."""
    if isinstance(value, dict):
        if ignored := [key for key in value if key.endswith(("_pixels", "_height", "_width")) and value[key]]:
            raise UserError(f"an image sets {some(ignored)}. Set sizes for all in data.processor_kwargs.")
        given = [value[key] for key in ("bytes", "image", "path", "url", "image_url") if value.get(key)]
        return reference(given[0] if given else None, folder, config)
    if isinstance(value, bytes):
        return value
    if isinstance(value, Image.Image):
        encoded = io.BytesIO()
        as_seen(value).save(encoded, "PNG")
        return encoded.getvalue()
    if not isinstance(value, str) or not value:
        raise UserError(
            f"an image is {value!r:.80}. Give a path, or an object with `bytes`, `path` or `image`."
        )
    if value.startswith(("http://", "https://")):
        return _fetch(value, config)
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except ValueError as error:
            raise UserError(f"an image's data: address is not base64 ({error}).") from None
    path = unquote(value.removeprefix("file://")) if value.startswith("file://") else value
    return folder / Path(path).expanduser()


def _fetch(url: str, config: DataConfig) -> bytes:
    if not config.fetch_urls:
        raise UserError(
            f"an image is at {url:.200}. Download it, or set data.fetch_urls=true to allow fetching."
        )
    content = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            for block in response.raise_for_status().iter_bytes():
                content += block
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise UserError(
                        f"{url:.200} is over {MAX_DOWNLOAD_BYTES >> 20} MiB, the limit for an image."
                    )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"{url:.200} could not be fetched: {error}") from None
    return bytes(content)


@contextmanager
def _explained_errors(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(
            f"there is no image {name}. Relative paths start at the data file's folder."
        ) from None
    except Image.UnidentifiedImageError:
        raise UserError(f"the image {name} is broken, or is not one of {some(FORMATS, 10)}.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"the image {name} cannot be read: {error}") from None


def check_size(picture: Image.Image, name: str, config: DataConfig) -> None:
    if picture.width * picture.height > config.max_image_pixels:
        raise UserError(
            f"the image {name} is {picture.width}x{picture.height}, over the limit of "
            f"{config.max_image_pixels:,} pixels. Shrink it, or raise data.max_image_pixels."
        )


@contextmanager
def _opened(image: Reference, config: DataConfig, where: str = IN_ROW) -> Iterator[Image.Image]:
    file, name = (io.BytesIO(image), where) if isinstance(image, bytes) else (image, str(image))
    with _explained_errors(name), Image.open(file, formats=FORMATS) as picture:
        check_size(picture, name, config)
        yield picture


def read_bytes(image: Reference) -> bytes:
    """The image, still encoded."""
    if isinstance(image, bytes):
        return image
    with _explained_errors(str(image)):
        return image.read_bytes()


def measure(image: Reference, config: DataConfig) -> tuple[int, int]:
    """Width and height as seen. It checks that the file is whole without keeping any pixels."""
    with _opened(image, config) as picture:
        width, height = picture.size
        # A PNG's EXIF block may follow its pixels, and asking for it would decode them.
        has_exif = picture.format != "PNG" or "exif" in picture.info
        sideways = (
            has_exif
            and picture.format != "TIFF"
            and picture.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
        )
    with _opened(image, config) as picture:
        if picture.format == "JPEG":  # has no checksums; reading it at an eighth of its size is cheap
            picture.draft("L", (1, 1))
            picture.load()
        else:
            picture.verify()
    return (height, width) if sideways else (width, height)


def decode(image: Reference, config: DataConfig, where: str = IN_ROW) -> Image.Image:
    with _opened(image, config, where) as picture:
        return as_seen(picture)


def as_seen(picture: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, with transparent parts on white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        picture = Image.fromarray((numpy.asarray(picture).clip(0, 65535) >> 8).astype(numpy.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
