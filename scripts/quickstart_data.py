"""Write two corpora from text that every Python has: its library's source, and its help topics."""

import json
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def write_corpus(path: Path, texts: list[str]) -> None:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    write_corpus(folder / "code.jsonl", [path.read_text("utf-8", "replace") for path in modules])
    write_corpus(folder / "prose.jsonl", list(topics.values()))
