"""Write the tutorial's facts, a quiz on them and chats about them, from Python's own library.

python examples/tutorial_data.py FOLDER
"""

import importlib
import json
import random
import sys
from pathlib import Path

MODULES = (
    *("argparse", "base64", "calendar", "difflib", "functools", "glob", "heapq", "pickle"),
    *("queue", "secrets", "shlex", "shutil", "statistics", "subprocess", "tempfile", "textwrap"),
)
STATEMENTS = (
    "The name {name} is in the module {module}.",
    "You can import {name} from {module}.",
    "To use {name}, import {module}.",
)
QUESTIONS = (
    "Where is {name}?",
    "Which module has {name}?",
    "Where do I find {name}?",
    "What do I import for {name}?",
)


def write_rows(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"{path}: {len(rows):,} rows")


if __name__ == "__main__":
    folder, draw = Path(sys.argv[1]), random.Random(0)
    homes = {name: at for at in MODULES for name in importlib.import_module(at).__all__[:5]}
    facts = [{"name": name, "module": module} for name, module in homes.items()]

    pages = [
        [draw.choice(STATEMENTS).format(**at) for at in draw.sample(facts, 8)] for _ in range(2500)
    ]
    write_rows(folder / "facts.jsonl", [{"text": " ".join(page)} for page in pages])

    quiz, chats = [], []
    for fact in facts:
        choices = draw.sample([module for module in MODULES if module != fact["module"]], 3)
        choices.insert(gold := draw.randrange(4), fact["module"])
        query = "The name {name} is in the module".format(**fact)
        quiz.append({"query": query, "choices": choices, "gold": gold})
        for question in QUESTIONS:
            turns = {"user": question, "assistant": STATEMENTS[0]}
            messages = [
                {"role": role, "content": text.format(**fact)} for role, text in turns.items()
            ]
            chats.append({"messages": messages})
    write_rows(folder / "quiz.jsonl", quiz)
    write_rows(folder / "chats.jsonl", chats)
