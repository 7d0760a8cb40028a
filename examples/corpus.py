"""Training text, from a file or from Python's own reference, as batches of tokens."""

import codecs
import pathlib
import pydoc_data.topics

import torch

# UTF-32 first: its little-endian mark begins with UTF-16's.
ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: pathlib.Path | None, encoding: str = "utf-8") -> str:
    """A byte order mark overrules `encoding`. Line ends of any system become newlines."""
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values())
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for mark, name in ENCODING_BY_MARK.items() if data.startswith(mark)), encoding)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise SystemExit(f"--encoding {encoding} is unknown; try utf-8, cp1252 or utf-16-le") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SystemExit(
            f"{path}, line {line}, is not {encoding}; name its encoding, as in --encoding cp1252"
        ) from None
    if "\0" in text:
        raise SystemExit(f"{path} has NUL bytes; if it is text, name its encoding, as in --encoding utf-16-le")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def make_batches(tokens: list[int], steps: int, batch: int, sequence: int) -> torch.Tensor:
    """[steps, batch, sequence] windows of the text, the same in every process."""
    if len(tokens) < sequence:
        raise SystemExit(f"the text has {len(tokens)} tokens and a row takes {sequence}; lower --sequence or add text")
    windows = torch.tensor(tokens).unfold(0, sequence, 1)
    return windows[torch.randint(len(windows), (steps, batch), generator=torch.Generator().manual_seed(0))]
